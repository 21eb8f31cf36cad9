/* format: the fields that hold an answer to a JSON schema, in OpenAI's spellings and vLLM's. Private to proto/. */
#pragma once
#include "proto/reader.h"

/* After `ignore_eos` and `tool_choice`. */
void format_read(struct reader *reader, struct api_request *request);
