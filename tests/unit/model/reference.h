/* The forward pass of a tiny checkpoint, written plainly: no fusion, no pages and no narrow types. */
#pragma once
#include "server/model/config.h"
#include "tests/unit/model/score.h"

struct scores reference_scores(const struct model_config *config, const struct sequence *sequence);
