#include "proto/json_read.h"
#include "proto/json_write.h"
#include "tests/unit/test.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static struct api_error err;

/* The copy is exactly as long as the text, so that a sanitizer sees any read past it. */
static json_t *read_bytes(const char *text, size_t size_bytes)
{
    char *copy = memcpy(malloc(size_bytes + !size_bytes), text, size_bytes);
    json_t *json = json_read_object(copy, size_bytes, &err);
    free(copy);
    return json;
}

static void expect_read_as(const char *text, const char *plain)
{
    json_t *json = read_bytes(text, strlen(text)), *expected = json_loads(plain, JSON_ALLOW_NUL, NULL);
    assert_true(json_equal(json, expected));
    json_decref(json);
    json_decref(expected);
}

static void expect_refusal(const char *text, size_t size_bytes, const char *words)
{
    assert_null(read_bytes(text, size_bytes));
    assert_int_equal(err.status, HTTP_BAD_REQUEST);
    assert_non_null(strstr(err.message, words));
}

TEST(mends_stray_surrogates_only)
{
    expect_read_as("{\"a\":\"\\ud83e x \\uDDA9\\ud83e\\ud83e\\udda9\"}",
                   "{\"a\":\"\\ufffd x \\ufffd\\ufffd🦩\"}");
    expect_read_as("{\"a\":\"\\\\ud83e \\ud7ff \\u0000\"}", "{\"a\":\"\\\\ud83e \\ud7ff \\u0000\"}");
}

TEST(reads_huge_integers_as_reals)
{
    expect_read_as("{\"a\":[9223372036854775807,-9223372036854775808,\"99999999999999999999\"]}",
                   "{\"a\":[9223372036854775807,-9223372036854775808,\"99999999999999999999\"]}");
    expect_read_as("{\"a\":[9223372036854775808,-100000000000000000000,0.12345678901234567890123]}",
                   "{\"a\":[9223372036854775808.0,-1e20,0.12345678901234567890123]}");
}

TEST(skips_a_byte_order_mark)
{
    expect_read_as("\xef\xbb\xbf{\r\n\"a\":1\r\n}\r\n", "{\"a\":1}");
}

TEST(names_what_is_wrong)
{
    expect_refusal("", 0, "empty");
    expect_refusal("[]", 2, "must be a JSON object");
    expect_refusal("\xff\xfe{\0}\0", 6, "UTF-16");
    expect_refusal("{\0}\0", 4, "UTF-16");
    expect_refusal("\x1f\x8b\x08", 3, "compressed");
    expect_refusal("{\n\"a\":x}", 8, "line 2");
}

TEST(refuses_every_truncation)
{
    const char text[] = "{\"a\":[\"\\ud83e\\udda9\\\"\",-123456789012345678901]}";
    for (size_t size_bytes = 1; size_bytes < strlen(text); size_bytes++)
        expect_refusal(text, size_bytes, "not valid JSON");
}

static void expect_limit(const char *item, size_t n_items, const char *words)
{
    struct buffer text = {0};
    buffer_append_string(&text, "{\"a\":[");
    for (size_t i = 0; i < n_items; i++)
        buffer_append_string(&text, item);
    expect_refusal(text.data, text.size_bytes, words);
    buffer_free(&text);
}

TEST(limits_what_parsing_may_cost)
{
    expect_limit("[", JSON_READ_MAX_DEPTH, "nests deeper");
    expect_limit("{},", JSON_READ_MAX_CONTAINERS, "lists and objects");
    expect_limit("1,", JSON_READ_MAX_VALUES, "JSON values");
    expect_limit("\"[\",", JSON_READ_MAX_CONTAINERS, "not valid JSON");
}

TEST(writes_any_bytes_as_a_valid_string)
{
    const char text[] = "a\"\\\n\0é\xff\xed\xa0\x80\xe2\x80\xa8\xc2\x85\xf0\x9f";
    struct buffer out = {0};
    json_write_string(&out, text, sizeof text - 1);
    assert_string_equal(out.data,
                        "\"a\\\"\\\\\\n\\u0000é\ufffd\ufffd\ufffd\ufffd\\u2028\\u0085\ufffd\ufffd\"");
    buffer_free(&out);
}

TEST(writes_numbers)
{
    struct buffer out = {0};
    const float logprobs[] = {0, -2, -0.1f, -1e-10f, 1e-7f, -INFINITY, NAN};
    for (size_t i = 0; i < sizeof logprobs / sizeof *logprobs; i++) {
        json_write_logprob(&out, logprobs[i]);
        json_write_separator(&out);
    }
    json_write_integer(&out, INT64_MIN);
    assert_string_equal(out.data,
                        "0.0,-2.0,-0.100000001,-1.00000001e-10,0.0,-9999.0,-9999.0,-9223372036854775808");
    buffer_free(&out);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(mends_stray_surrogates_only),
        cmocka_unit_test(reads_huge_integers_as_reals),
        cmocka_unit_test(skips_a_byte_order_mark),
        cmocka_unit_test(names_what_is_wrong),
        cmocka_unit_test(refuses_every_truncation),
        cmocka_unit_test(limits_what_parsing_may_cost),
        cmocka_unit_test(writes_any_bytes_as_a_valid_string),
        cmocka_unit_test(writes_numbers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
