/* What the OpenCL loader calls, and what the other files share. */

#include "layer.h"

#include <fcntl.h>
#include <stdarg.h>

enum { CL_LAYER_API_VERSION_100 = 100, CL_LAYER_API_VERSION = 0x4240 };

function next[MOST_FUNCTIONS], ours[MOST_FUNCTIONS];

int32_t answer(const void *value, size_t length, size_t room, void *into, size_t *size) {
    if (into && room < length) return CL_INVALID_VALUE;
    if (into) memcpy(into, value, length);
    if (size) *size = length;
    return CL_SUCCESS;
}

bool shared_path(char path[PATH_MAX], const char *name) {
    const char *folder = getenv("GPU_RIG_FOLDER");
    return folder && snprintf(path, PATH_MAX, "%s/%s", folder, name) < PATH_MAX;
}

bool own_path(char path[PATH_MAX], const char *name) {
    char own_name[NAME_MAX];
    snprintf(own_name, sizeof(own_name), "%d.%s", getpid(), name);
    return shared_path(path, own_name);
}

void record(const char *name, const char *format, ...) {
    char path[PATH_MAX];
    if (!own_path(path, name)) return;
    int file = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0) return;
    va_list values;
    va_start(values, format);
    vdprintf(file, format, values);
    va_end(values);
    close(file);
}

int32_t clGetLayerInfo(uint32_t what, size_t room, void *into, size_t *size) {
    static const uint32_t version = CL_LAYER_API_VERSION_100;
    return what == CL_LAYER_API_VERSION ? ANSWER(version) : CL_INVALID_VALUE;
}

int32_t clInitLayer(uint32_t count, const function *below, uint32_t *our_count,
                    const function **our_table) {
    if (count <= GET_EXTENSION || count > MOST_FUNCTIONS) return CL_INVALID_VALUE;
    memcpy(next, below, count * sizeof(function));
    memcpy(ours, below, count * sizeof(function));
    intercept_device();
    intercept_launches();
    intercept_memory();
    intercept_programs();
    *our_count = count;
    *our_table = ours;
    return CL_SUCCESS;
}

/* Newer loaders ask for these two instead. */
int32_t clInitLayerWithProperties(uint32_t count, const function *below, uint32_t *our_count,
                                  const function **our_table, const void *properties) {
    (void)properties;
    return clInitLayer(count, below, our_count, our_table);
}

int32_t clDeinitLayer(void) { return CL_SUCCESS; }
