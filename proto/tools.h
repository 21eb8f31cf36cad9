/* tools: the fields that say what form an answer takes. Private to proto/. */
#pragma once
#include "proto/reader.h"

/* `tools`, and whether `tool_choice` is "none": what shapes the prompt. */
void tools_read(struct reader *reader, struct api_request *request);

/* After that, for a request that generates: checks the tools, and reads how they may be called. */
void tool_choice_read(struct reader *reader, struct api_request *request);

/* After `ignore_eos` and `tool_choice`. */
void response_format_read(struct reader *reader, struct api_request *request);
