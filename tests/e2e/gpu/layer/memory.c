/* Records a process's device memory, in buffers and in unified shared memory (USM).
 *
 * Each line of PID.memory is an event, a handle, a number of bytes, and the host address involved.
 * While the link `holder` leads to /proc/PID/exe of a live process, no other process gets memory. */

#include "layer.h"

enum {
    CL_MEM_USE_HOST_PTR = 1 << 3,
    CL_MEM_COPY_HOST_PTR = 1 << 5,
    PROBE_BYTES = 1024, /* The plugin tries a little memory out when it opens a device. */
};

static void log_memory(const char *event, const void *handle, size_t size, const void *host) {
    record("memory", "%s %zu %zu %zu\n", event, (size_t)handle, size, (size_t)host);
}

static bool is_refused(size_t size, int32_t *status) {
    char link[PATH_MAX], holder[64] = "";
    if (size <= PROBE_BYTES || !shared_path(link, "holder") || access(link, F_OK) != 0) return false;
    if (readlink(link, holder, sizeof(holder) - 1) < 0) return false;
    if (atoi(holder + strlen("/proc/")) == getpid()) return false;
    if (status) *status = CL_MEM_OBJECT_ALLOCATION_FAILURE;
    return true;
}

static void log_destruction(void *buffer, void *unused) {
    (void)unused;
    log_memory("free", buffer, 0, NULL);
}

static void *create_buffer(void *context, uint64_t flags, size_t size, void *host,
                           int32_t *status) {
    typedef int32_t (*set_destructor)(void *, void (*)(void *, void *), void *);
    if (is_refused(size, status)) return NULL;
    void *buffer = NEXT(CREATE_BUFFER, create_buffer)(context, flags, size, host, status);
    if (!buffer) return NULL;
    log_memory(flags & CL_MEM_USE_HOST_PTR ? "host-buffer" : "buffer", buffer, size, host);
    if (flags & CL_MEM_COPY_HOST_PTR) log_memory("copy", buffer, size, host);
    ((set_destructor)next[SET_DESTRUCTOR])(buffer, log_destruction, NULL);
    return buffer;
}

static void *create_sub_buffer(void *buffer, uint64_t flags, uint32_t kind,
                               const size_t origin_and_size[2], int32_t *status) {
    log_memory("sub-buffer", buffer, origin_and_size[1], NULL);
    return NEXT(CREATE_SUB_BUFFER, create_sub_buffer)(buffer, flags, kind, origin_and_size, status);
}

/* The plugin expects a blocking write to have landed. This runtime has only queued a copy of it. */
static int32_t write_buffer(void *queue, void *buffer, uint32_t blocks, size_t offset, size_t size,
                            const void *from, uint32_t count, void *const *after, void **event) {
    log_memory("copy", buffer, size, from);
    int32_t status = NEXT(WRITE_BUFFER, write_buffer)(queue, buffer, blocks, offset, size, from,
                                                      count, after, event);
    return blocks && status == CL_SUCCESS ? ((int32_t (*)(void *))next[FINISH])(queue) : status;
}

/* USM is an extension, so its functions are not in the table. The plugin asks for them by name. */
enum { ALLOCATE_HOST, ALLOCATE_DEVICE, FREE_USM, COPY_USM, EXTENSIONS };
static function next_extension[EXTENSIONS];
#define NEXT_EXTENSION(place, mine) ((__typeof__(&mine))next_extension[place])

static void *allocate_host(void *context, const void *properties, size_t size, uint32_t alignment,
                           int32_t *status) {
    if (is_refused(size, status)) return NULL;
    void *memory =
        NEXT_EXTENSION(ALLOCATE_HOST, allocate_host)(context, properties, size, alignment, status);
    if (memory) log_memory("usm-host", memory, size, NULL);
    return memory;
}

static void *allocate_device(void *context, void *device, const void *properties, size_t size,
                             uint32_t alignment, int32_t *status) {
    if (is_refused(size, status)) return NULL;
    void *memory = NEXT_EXTENSION(ALLOCATE_DEVICE, allocate_device)(context, device, properties,
                                                                    size, alignment, status);
    if (memory) log_memory("usm-device", memory, size, NULL);
    return memory;
}

static int32_t free_usm(void *context, void *memory) {
    log_memory("free", memory, 0, NULL);
    return NEXT_EXTENSION(FREE_USM, free_usm)(context, memory);
}

static int32_t copy_usm(void *queue, uint32_t blocks, void *into, const void *from, size_t size,
                        uint32_t count, void *const *after, void **event) {
    log_memory("copy", into, size, from);
    return NEXT_EXTENSION(COPY_USM, copy_usm)(queue, blocks, into, from, size, count, after, event);
}

static function get_extension(void *platform, const char *name) {
    static const struct {
        const char *name;
        function ours;
    } extensions[EXTENSIONS] = {
        [ALLOCATE_HOST] = {"clHostMemAllocINTEL", (function)allocate_host},
        [ALLOCATE_DEVICE] = {"clDeviceMemAllocINTEL", (function)allocate_device},
        [FREE_USM] = {"clMemFreeINTEL", (function)free_usm},
        [COPY_USM] = {"clEnqueueMemcpyINTEL", (function)copy_usm},
    };
    function found = NEXT(GET_EXTENSION, get_extension)(platform, name);
    for (int place = 0; found && place < EXTENSIONS; place++) {
        if (strcmp(name, extensions[place].name) != 0) continue;
        next_extension[place] = found;
        return extensions[place].ours;
    }
    return found;
}

void intercept_memory(void) {
    ours[CREATE_BUFFER] = (function)create_buffer;
    ours[CREATE_SUB_BUFFER] = (function)create_sub_buffer;
    ours[WRITE_BUFFER] = (function)write_buffer;
    ours[GET_EXTENSION] = (function)get_extension;
}
