// What a kernel that was compiled for the host asks of the driver's double.
#pragma once

struct HostIndex {
    unsigned x, y, z;
};

// An operand of inline PTX: a variable that it may write, or a value.
struct HostOperand {
    void *place;
    unsigned long long bits;
    int size;
};

struct HostMachine {
    HostIndex thread, block, block_size, grid_size;
    void (*run_ptx)(void **parsed, const char *text, HostOperand *operands);
    // The value of lane `source`, and a bit for each lane whose value is not zero.
    unsigned long long (*shuffle)(unsigned mask, unsigned long long value, int source);
    unsigned (*vote)(unsigned mask, bool value);
    // How many of the block's threads passed true.
    int (*sync_block)(bool value);
    void *(*static_shared)(const void *key, unsigned long long size, unsigned long long alignment);
    char *shared_window;
};

enum { HOST_DYNAMIC_SHARED_START = 1024 };

// What stands in for a cubin: this, and then a shared library.
struct HostImage {
    char magic[8];
    unsigned long long size;
};
#define HOST_IMAGE_MAGIC "hostcode"
