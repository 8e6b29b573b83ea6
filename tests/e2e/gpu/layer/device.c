/* What the device says of itself. GPU_RIG_DISCRETE=1 makes it a discrete GPU,
 * GPU_RIG_LUNAR_LAKE=1 gives it that generation's version, and GPU_RIG_DRIVER is its driver's. */

#include "layer.h"

enum {
    CL_DEVICE_TYPE_CPU = 1 << 1,
    CL_DEVICE_TYPE_GPU = 1 << 2,
    CL_DEVICE_TYPE = 0x1000,
    CL_DEVICE_NAME = 0x102B,
    CL_DRIVER_VERSION = 0x102D,
    CL_DEVICE_HOST_UNIFIED_MEMORY = 0x1035,
    CL_DEVICE_IP_VERSION_INTEL = 0x4250,
};

/* IP versions 12.0.0 and 20.4.4. Neither device claims XMX, whose kernels a CPU cannot run. */
enum { XE_LP = 12 << 22, LUNAR_LAKE = 20 << 22 | 4 << 14 | 4 };

static bool is_on(const char *variable) {
    const char *value = getenv(variable);
    return value && strcmp(value, "1") == 0;
}

static int32_t get_device_ids(void *platform, uint64_t type, uint32_t room, void **into,
                              uint32_t *count) {
    if (type & CL_DEVICE_TYPE_GPU) type |= CL_DEVICE_TYPE_CPU;
    return NEXT(GET_DEVICE_IDS, get_device_ids)(platform, type, room, into, count);
}

static int32_t get_device_info(void *device, uint32_t what, size_t room, void *into, size_t *size) {
    static const uint64_t type = CL_DEVICE_TYPE_GPU;
    static const char name[] = "Intel(R) Simulated Graphics";
    const uint32_t ip_version = is_on("GPU_RIG_LUNAR_LAKE") ? LUNAR_LAKE : XE_LP;
    const uint32_t shares_memory = !is_on("GPU_RIG_DISCRETE");
    const char *driver = getenv("GPU_RIG_DRIVER");
    if (what == CL_DRIVER_VERSION && driver) {
        return answer(driver, strlen(driver) + 1, room, into, size);
    }
    switch (what) {
    case CL_DEVICE_TYPE: return ANSWER(type);
    case CL_DEVICE_NAME: return ANSWER(name);
    case CL_DEVICE_IP_VERSION_INTEL: return ANSWER(ip_version);
    case CL_DEVICE_HOST_UNIFIED_MEMORY: return ANSWER(shares_memory);
    default: return NEXT(GET_DEVICE_INFO, get_device_info)(device, what, room, into, size);
    }
}

void intercept_device(void) {
    ours[GET_DEVICE_IDS] = (function)get_device_ids;
    ours[GET_DEVICE_INFO] = (function)get_device_info;
}
