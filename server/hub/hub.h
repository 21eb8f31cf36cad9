/* hub: turns MODEL, a folder or a Hugging Face name, into a local folder.
 * Downloads are left to skimd-download, a program beside this one, so that the daemon links no TLS client.
 * Reads HF_HUB_CACHE, HF_HOME and HF_HUB_OFFLINE; the downloader also reads HF_ENDPOINT and HF_TOKEN. */
#pragma once
#include <limits.h>
#include <stdbool.h>

#include "base/error.h"

struct hub_request {
    const char *model;    /* An existing folder wins over a hub name that is spelled the same. */
    const char *revision; /* A branch, tag or commit; NULL for main. */
    bool skip_weights;    /* Only the configuration and the tokenizer are needed. */
};

/* Blocks for as long as the download takes, showing its progress on stderr.
 * When the hub cannot be asked, a complete copy in the cache is used. */
int hub_resolve(char folder[PATH_MAX], const struct hub_request *request, struct error *err);
