#include "proto/openapi.h"

static const unsigned char bytes[] = {
#include "proto/openapi.inc"
};

const struct api_string api_description = {(const char *)bytes, sizeof bytes};
