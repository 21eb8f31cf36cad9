/* error: a failure's cause, in words that tell the user what to change.
 * A function that can fail returns 0 or a negated errno code, and fills the caller's struct error. */
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

struct error {
    int code; /* A positive errno value. */
    char message[512];
};

/* Formats the message, in which %m stands for strerror(code). */
void error_format(struct error *err, int code, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* Puts the formatted text and ": " in front of the message. */
void error_prepend(struct error *err, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Always negative, in a way that compilers and analysers can see. */
static inline int error_status(const struct error *err)
{
    int status = -err->code;
    return status < 0 ? status : -1;
}

/* Both evaluate to the negated code, so that a failure is one statement: return error_set(...). */
#define error_set(err, code, ...) (error_format(err, code, __VA_ARGS__), error_status(err))
#define error_wrap(err, ...) (error_prepend(err, __VA_ARGS__), error_status(err))

#ifdef __cplusplus
}
#endif
