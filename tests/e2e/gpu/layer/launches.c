/* Makes a process's kernel launches fail or wait, as the files in its folder PID.faults say.
 *
 * `fail-next` and `delay-next` act once, and `delay-all` acts on every launch. A delay's file holds
 * a number of microseconds. */

#include "layer.h"

#include <time.h>

static bool take(const char *name) {
    char path[PATH_MAX];
    return own_path(path, name) && unlink(path) == 0;
}

static long microseconds_in(const char *name) {
    char path[PATH_MAX];
    FILE *file = own_path(path, name) ? fopen(path, "re") : NULL;
    long microseconds = 0;
    if (!file) return 0;
    if (fscanf(file, "%ld", &microseconds) != 1) microseconds = 0;
    fclose(file);
    return microseconds;
}

static void wait_as_told(void) {
    long once = microseconds_in("faults/delay-next");
    long microseconds = microseconds_in("faults/delay-all");
    if (once && take("faults/delay-next")) microseconds += once;
    struct timespec left = {microseconds / 1000000, microseconds % 1000000 * 1000};
    while (microseconds && nanosleep(&left, &left) != 0) continue;
}

static int32_t launch_kernel(void *queue, void *kernel, uint32_t dimensions, const size_t *offsets,
                             const size_t *sizes, const size_t *group_sizes, uint32_t count,
                             void *const *after, void **event) {
    char faults[PATH_MAX];
    if (own_path(faults, "faults") && access(faults, F_OK) == 0) {
        if (take("faults/fail-next")) return CL_OUT_OF_RESOURCES;
        wait_as_told();
    }
    return NEXT(LAUNCH_KERNEL, launch_kernel)(queue, kernel, dimensions, offsets, sizes,
                                              group_sizes, count, after, event);
}

void intercept_launches(void) { ours[LAUNCH_KERNEL] = (function)launch_kernel; }
