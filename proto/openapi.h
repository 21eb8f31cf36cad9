/* openapi: the text of openapi.yaml, built into the binary. */
#pragma once
#include "proto/request.h"

extern const struct api_string api_description;
