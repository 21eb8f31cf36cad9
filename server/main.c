#include "base/log.h"
#include "server/lifecycle.h"

#include <stdlib.h>

enum { EXIT_USAGE = 2 };

int main(int argc, char **argv)
{
    struct options options;
    struct error err;
    if (options_parse(&options, argc, argv, &err) < 0) {
        log_error("%s", err.message);
        return EXIT_USAGE;
    }
    if (options.command == COMMAND_HELP) {
        options_print_help(stdout);
        return EXIT_SUCCESS;
    }
    if (options.command == COMMAND_VERSION) {
        puts("skimd " SKIMD_VERSION);
        return EXIT_SUCCESS;
    }
    struct ending ending = lifecycle_run(&options);
    int status = ending.failed ? EXIT_FAILURE : EXIT_SUCCESS;
    if (ending.threads_remain)
        _Exit(status);
    return status;
}
