#include "tests/unit/model/folder.h"

#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/buffer.h"

char folder[] = "/tmp/skimd-model-XXXXXX";

int folder_setup(void **state __attribute__((unused)))
{
    return mkdtemp(folder) ? 0 : -1;
}

int folder_teardown(void **state __attribute__((unused)))
{
    folder_clear();
    return rmdir(folder);
}

void folder_clear(void)
{
    DIR *entries = opendir(folder);
    if (!entries)
        return;
    for (const struct dirent *entry; (entry = readdir(entries));)
        if (entry->d_name[0] != '.')
            assert_int_equal(unlink(folder_path(entry->d_name)), 0);
    closedir(entries);
}

const char *folder_path(const char *name)
{
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return path;
}

void folder_write(const char *name, const void *data, size_t size_bytes)
{
    FILE *file = fopen(folder_path(name), "wb");
    assert_non_null(file);
    assert_int_equal(fwrite(data, 1, size_bytes, file), size_bytes);
    assert_int_equal(fclose(file), 0);
}

void folder_write_text(const char *name, const char *text)
{
    folder_write(name, text, strlen(text));
}

json_t *parse_members(const char *members)
{
    struct buffer text = {0};
    buffer_printf(&text, "{%s}", members);
    for (char *quote = text.data; (quote = strchr(quote, '\''));)
        *quote = '"';
    json_error_t cause;
    json_t *object = json_loads(text.data, JSON_DECODE_INT_AS_REAL, &cause);
    if (!object)
        fail_msg("%s in %s", cause.text, text.data);
    buffer_free(&text);
    return object;
}

void folder_write_config(const char *changes)
{
    json_t *config =
        parse_members("'model_type': 'llama', 'num_hidden_layers': 2, 'hidden_size': 192, "
                      "'intermediate_size': 328, 'num_attention_heads': 3, 'num_key_value_heads': 1, "
                      "'vocab_size': 203, 'max_position_embeddings': 8192");
    assert_int_equal(json_object_update_new(config, parse_members(changes)), 0);
    assert_int_equal(json_dump_file(config, folder_path("config.json"), 0), 0);
    json_decref(config);
}

void assert_refused(int rc, const struct error *err, const char *text)
{
    if (rc >= 0)
        fail_msg("expected a failure with \"%s\"", text);
    else if (!strstr(err->message, text))
        fail_msg("expected \"%s\" in \"%s\"", text, err->message);
}
