/* The few calls of NVIDIA's library that the agent makes. The file $FAKE_NVML has a letter for each GPU:
   f is free, b is busy, and l has fallen off the bus. */

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15 };

static const char *states(char *buffer) {
    FILE *file = fopen(getenv("FAKE_NVML"), "r");
    buffer[fread(buffer, 1, 15, file)] = 0;
    fclose(file);
    return buffer;
}

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = strlen(states((char[16]){0}));
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *device) {
    *device = index + 1;
    return states((char[16]){0})[index] == 'l' ? GPU_IS_LOST : SUCCESS;
}

int nvmlDeviceGetUUID(uintptr_t device, char *uuid, unsigned length) {
    snprintf(uuid, length, "GPU-%c", (int)('a' + device - 1));
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(uintptr_t device, unsigned *count, void *processes) {
    *count = states((char[16]){0})[device - 1] == 'b';
    return *count ? INSUFFICIENT_SIZE : SUCCESS;
}
