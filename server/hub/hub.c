#include "server/hub/hub.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/log.h"
#include "base/macros.h"
#include "server/hub/cache.h"

static bool is_offline(void)
{
    static const char *const yes[] = {"1", "on", "yes", "true"};
    const char *value = hub_getenv("HF_HUB_OFFLINE");
    for (size_t i = 0; value && i < ARRAY_LEN(yes); i++)
        if (strcasecmp(value, yes[i]) == 0)
            return true;
    return false;
}

/* Starts the program with stdout_fd as its output, and with no signal blocked. */
static int spawn(pid_t *pid, const char *const argv[], int stdout_fd, struct error *err)
{
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    posix_spawn_file_actions_init(&actions);
    int code = posix_spawn_file_actions_adddup2(&actions, stdout_fd, STDOUT_FILENO);
    if (!code)
        code = posix_spawn(pid, argv[0], &actions, &attributes, (char *const *)argv, environ);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    if (code == ENOENT)
        return error_set(err, code, "cannot run %s: %m; build skimd with libcurl, or name a folder", argv[0]);
    return code ? error_set(err, code, "cannot run %s: %m", argv[0]) : 0;
}

static void read_reply(int fd, char reply[PATH_MAX])
{
    size_t size_bytes = 0;
    for (;;) {
        ssize_t n_bytes = read(fd, reply + size_bytes, PATH_MAX - 1 - size_bytes);
        if (n_bytes > 0)
            size_bytes += (size_t)n_bytes;
        else if (n_bytes == 0 || errno != EINTR)
            break;
    }
    reply[size_bytes] = '\0';
}

/* See download/main.c for the other side. */
static int download(const struct hub_cache *cache, char snapshot[PATH_MAX], struct error *err)
{
    char self[PATH_MAX] = "", program[PATH_MAX];
    if (readlink("/proc/self/exe", self, sizeof self - 1) < 0)
        return error_set(err, errno, "cannot find skimd-download: /proc/self/exe: %m");
    int rc = hub_path(program, err, "%s/skimd-download", dirname(self));
    if (rc)
        return rc;
    int fds[2];
    if (pipe2(fds, O_CLOEXEC) != 0)
        return error_set(err, errno, "cannot run %s: %m", program);

    const char *argv[] = {program, cache->model, cache->revision, cache->skip_weights ? "text" : "all", NULL};
    pid_t pid = 0;
    rc = spawn(&pid, argv, fds[1], err);
    close(fds[1]);
    if (!rc)
        read_reply(fds[0], snapshot);
    close(fds[0]);
    if (rc)
        return rc;

    int status;
    while (waitpid(pid, &status, 0) < 0)
        if (errno != EINTR)
            return error_set(err, errno, "cannot wait for %s: %m", program);
    if (WIFSIGNALED(status))
        return error_set(err, EINTR, "%s was ended by signal %d", program, WTERMSIG(status));
    if (!*snapshot)
        return error_set(err, EIO, "%s exited with status %d", program, WEXITSTATUS(status));
    return WEXITSTATUS(status) ? error_set(err, EIO, "%s", snapshot) : 0;
}

static int use_path(char folder[PATH_MAX], const struct hub_request *request, mode_t mode, struct error *err)
{
    const char *extension = strrchr(request->model, '.');
    if (!S_ISDIR(mode) && extension && strcasecmp(extension, ".gguf") == 0)
        return error_set(err, ENOTDIR, "%s is GGUF, which is not read; take the model's safetensors release",
                         request->model);
    if (!S_ISDIR(mode))
        return error_set(err, ENOTDIR, "%s is a file; name the folder that holds config.json",
                         request->model);
    if (request->revision)
        log_warning("--revision is ignored, since %s is a folder and not a hub name", request->model);
    return hub_path(folder, err, "%s", request->model);
}

int hub_resolve(char folder[PATH_MAX], const struct hub_request *request, struct error *err)
{
    struct stat info;
    if (stat(request->model, &info) == 0)
        return use_path(folder, request, info.st_mode, err);
    if (errno == EACCES && !hub_is_safe(request->model, 2))
        return error_set(err, errno, "cannot open %s: %m; let user %u into every folder on that path",
                         request->model, geteuid());

    struct hub_cache cache;
    int rc = hub_cache_init(&cache, request, err);
    if (rc)
        return rc;
    if (is_offline()) {
        struct error cause;
        if (hub_cache_find(&cache, folder, &cause))
            return error_set(err, cause.code,
                             "%s is not a folder, and the cache has no whole copy of it (%s); HF_HUB_OFFLINE "
                             "is set, so unset it to download",
                             cache.model, cause.message);
        return 0;
    }
    struct error ignored;
    if (hub_is_hex(cache.revision, COMMIT_DIGITS) && !hub_cache_find(&cache, folder, &ignored))
        return 0; /* A commit never changes. */
    if (!download(&cache, folder, err))
        return 0;
    if (hub_cache_find(&cache, folder, &ignored))
        return error_wrap(err, "%s is not a folder, and cannot be downloaded", cache.model);
    log_warning("using the cached copy of %s: %s", cache.model, err->message);
    return 0;
}
