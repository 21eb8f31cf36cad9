/* progress: how far a download has come, on stderr. A terminal gets a bar; a log gets a line now and then. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

struct progress {
    const char *name;
    int64_t first_bytes, total_bytes;
    double start_s, shown_s;
    bool on_terminal;
};

void progress_start(struct progress *progress, const char *name, int64_t done_bytes, int64_t total_bytes);
void progress_update(struct progress *progress, int64_t done_bytes);
void progress_end(struct progress *progress, int64_t done_bytes);
