/* Makes the plugin's kernels build on this runtime. The file PID.programs gets a line for each
 * program, from source or from a binary. */

#include "layer.h"

/* The plugin goes on using kernels whose program it has released; this runtime cannot bear that. */
static int32_t release_program(void *program) {
    (void)program;
    return CL_SUCCESS;
}

/* The kernels rely on what Intel's GPU compiler makes of code that OpenCL leaves undefined. */
static const char prelude[] =
    /* Compressed KV caches are read through pointers of another type. */
    "#pragma clang diagnostic ignored \"-Wincompatible-pointer-types\"\n"
    /* The RMS norm squares negative numbers with native_powr. */
    "#define native_powr(x, y) native_powr(fabs(x), y)\n"
    /* Paged attention gives a block read an address for each lane, and expects the first's. */
    "#define intel_sub_group_block_read_us(p) intel_sub_group_block_read_us("
    "(p) - ((long)(p) - sub_group_broadcast((long)(p), 0)) / 2)\n";

/* Where a program came from, and the capacity that oneDNN would read now. */
static void log_program(const char *origin) {
    const char *capacity = getenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY");
    record("programs", "%s %s\n", origin, capacity ? capacity : "default");
}

static void *create_program(void *context, uint32_t count, const char **texts,
                            const size_t *lengths, int32_t *status) {
    const char *all_texts[count + 1];
    size_t all_lengths[count + 1]; /* Zero is for a text that ends with a NUL. */
    log_program("source");
    all_texts[0] = prelude;
    all_lengths[0] = 0;
    for (uint32_t i = 0; i < count; i++) {
        all_texts[i + 1] = texts[i];
        all_lengths[i + 1] = lengths ? lengths[i] : 0;
    }
    return NEXT(CREATE_PROGRAM, create_program)(context, count + 1, all_texts, all_lengths, status);
}

static void *import_program(void *context, uint32_t count, void *const *devices,
                            const size_t *lengths, const unsigned char **binaries,
                            int32_t *statuses, int32_t *status) {
    log_program("binary");
    return NEXT(IMPORT_PROGRAM, import_program)(context, count, devices, lengths, binaries,
                                                statuses, status);
}

/* Optimising the attention kernels takes minutes, against a second without. */
static int32_t build_program(void *program, uint32_t count, void **devices, const char *options,
                             void *callback, void *argument) {
    static const char more[] = "-cl-opt-disable";
    char all[(options ? strlen(options) : 0) + 1 + sizeof(more)];
    snprintf(all, sizeof(all), "%s %s", options ? options : "", more);
    return NEXT(BUILD_PROGRAM, build_program)(program, count, devices, all, callback, argument);
}

void intercept_programs(void) {
    ours[RELEASE_PROGRAM] = (function)release_program;
    ours[CREATE_PROGRAM] = (function)create_program;
    ours[IMPORT_PROGRAM] = (function)import_program;
    ours[BUILD_PROGRAM] = (function)build_program;
}
