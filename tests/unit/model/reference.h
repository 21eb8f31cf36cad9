/* The forward pass of a tiny checkpoint, written plainly: no fusion, no pages and no narrow types. */
#pragma once
#include "server/model/config.h"
#include "tests/unit/model/score.h"

enum { MAX_BLOCKS = MAX_SCORED_TOKENS / PAGE_TOKENS };

/* n_choosing is NULL, or zeros by row and block: it counts the KV heads of all layers that choose the block. */
struct scores reference_scores(const struct model_config *config, const struct sequence *sequence,
                               uint8_t (*n_choosing)[MAX_BLOCKS]);
