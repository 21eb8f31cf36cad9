#include "server/hub/download/progress.h"

#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"

#define TERMINAL_PERIOD_S 0.1
#define LOG_PERIOD_S 10.0

static void show(struct progress *progress, int64_t done_bytes)
{
    static const char bar[] = "====================";
    const int width = (int)sizeof bar - 1;
    progress->shown_s = clock_now_s();
    double share = progress->total_bytes ? (double)done_bytes / (double)progress->total_bytes : 1;
    double rate =
        (double)(done_bytes - progress->first_bytes) / (progress->shown_s - progress->start_s + 1e-6);
    char figures[96];
    snprintf(figures, sizeof figures, "%3d%% of %.1f MB, %.1f MB/s", (int)(100 * share),
             (double)progress->total_bytes / 1e6, rate / 1e6);
    if (progress->on_terminal)
        fprintf(stderr, "\r%-24.24s [%-*.*s] %s\033[K", progress->name, width, (int)(share * width), bar,
                figures);
    else
        log_info("downloading %s: %s", progress->name, figures);
}

void progress_start(struct progress *progress, const char *name, int64_t done_bytes, int64_t total_bytes)
{
    *progress = (struct progress){.name = name,
                                  .first_bytes = done_bytes,
                                  .total_bytes = total_bytes,
                                  .start_s = clock_now_s(),
                                  .on_terminal = isatty(STDERR_FILENO)};
    progress->shown_s = progress->start_s;
}

void progress_update(struct progress *progress, int64_t done_bytes)
{
    if (clock_now_s() - progress->shown_s >= (progress->on_terminal ? TERMINAL_PERIOD_S : LOG_PERIOD_S))
        show(progress, done_bytes);
}

void progress_end(struct progress *progress, int64_t done_bytes)
{
    show(progress, done_bytes);
    if (progress->on_terminal)
        fputc('\n', stderr);
}
