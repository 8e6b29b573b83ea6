/* An OpenCL layer that presents Intel's CPU runtime as an Intel GPU, so that OpenVINO's GPU
 * plugin accepts it. The few OpenCL definitions that it needs are here, so it needs no headers.
 *
 * A test and the layer talk through files in the folder GPU_RIG_FOLDER, if that is set. */

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#pragma GCC visibility push(hidden)

enum {
    CL_SUCCESS = 0,
    CL_MEM_OBJECT_ALLOCATION_FAILURE = -4,
    CL_OUT_OF_RESOURCES = -5,
    CL_INVALID_VALUE = -30,
};

/* Places in cl_icd_dispatch, the table of functions in CL/cl_icd.h, which only grows at its end. */
enum {
    GET_DEVICE_IDS = 2,
    GET_DEVICE_INFO = 3,
    CREATE_BUFFER = 14,
    CREATE_PROGRAM = 26,
    IMPORT_PROGRAM = 27,
    RELEASE_PROGRAM = 29,
    BUILD_PROGRAM = 30,
    FINISH = 47,
    WRITE_BUFFER = 49,
    LAUNCH_KERNEL = 59,
    CREATE_SUB_BUFFER = 82,
    SET_DESTRUCTOR = 83,
    GET_EXTENSION = 107,
    MOST_FUNCTIONS = 256,
};

typedef void (*function)(void);
extern function next[MOST_FUNCTIONS], ours[MOST_FUNCTIONS];

/* Calls the function that `mine` stands in for. */
#define NEXT(place, mine) ((__typeof__(&mine))next[place])

/* Answers one of OpenCL's queries, whose last three parameters are always the same. */
#define ANSWER(value) answer(&(value), sizeof(value), room, into, size)
int32_t answer(const void *value, size_t length, size_t room, void *into, size_t *size);

/* The path of `name` in the folder, and of `PID.name`. They are false if there is no folder. */
bool shared_path(char path[PATH_MAX], const char *name);
bool own_path(char path[PATH_MAX], const char *name);

/* Adds to this process's file `name`. */
__attribute__((format(printf, 2, 3))) void record(const char *name, const char *format, ...);

/* Each puts its file's functions into `ours`. */
void intercept_device(void);
void intercept_launches(void);
void intercept_memory(void);
void intercept_programs(void);

#pragma GCC visibility pop
