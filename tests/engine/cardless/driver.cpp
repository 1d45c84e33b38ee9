// A stand-in for NVIDIA's driver, with two cards. A module is a shared library, and a card's memory is the host's.
//
// Nothing runs until its stream is synchronized. A misuse gets the error that cuda.h documents for it.
#include <dlfcn.h>
#include <elf.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <string>
#include <vector>

enum Result {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    ILLEGAL_ADDRESS = 700,
    LAUNCH_OUT_OF_RESOURCES = 701,
};
constexpr unsigned WARP = 32;
constexpr int CARDS = 2, FIRST_HANDLE = 70;  // a device's handle need not be its ordinal

struct Context { bool retained; };
struct Module { void *library; Context *context; };
using Entry = void (*)(uint64_t, uint64_t, uint64_t, uint64_t, const void *row);
struct Function { Entry entry; Module *module; };
struct Shuffle { double value; unsigned distance; };

static bool initialized;
static Context primary[CARDS];
static thread_local std::vector<Context *> contexts;
static thread_local void *torch_stream;
static std::map<void *, std::vector<std::function<void()>>> queues;
static std::map<std::string, int> failures;
static std::vector<Shuffle> shuffles[WARP];

static Context *current() { return contexts.empty() ? nullptr : contexts.back(); }

static void require(bool holds, const char *fault) {
    if (holds) return;
    fprintf(stderr, "stand-in driver: %s\n", fault);
    _exit(1);
}

#define REFUSE(condition, result) if (condition) return result
#define ENTER REFUSE(failures[__func__], failures[__func__]); REFUSE(!initialized, NOT_INITIALIZED)

extern "C" {

struct Index { unsigned x; } blockIdx, threadIdx;
int tensors_card, launches, pushes, pinned_blocks, backwards, last_block_only;

// Threads

// A warp's threads run from last to first, so the one that is asked has already made this shuffle.
double shuffle_down(unsigned mask, double value, unsigned distance) {
    const unsigned lane = threadIdx.x % WARP, asked = lane + distance;
    const size_t turn = shuffles[lane].size();
    shuffles[lane].push_back({value, distance});
    const auto &last = shuffles[WARP - 1];
    require(mask == ~0u && turn < last.size() && last[turn].distance == distance, "a warp diverges at a shuffle");
    return asked < WARP ? shuffles[asked][turn].value : value;
}

static void run_grid(unsigned blocks, unsigned threads, const std::function<void()> &thread) {
    const uint64_t each = threads / WARP, warps = blocks * each;
    for (uint64_t turn = last_block_only ? warps - each : 0; turn < warps; turn++) {
        const uint64_t warp = backwards ? warps - 1 - turn : turn;
        for (unsigned lane = WARP; lane--;) {
            blockIdx.x = warp / each, threadIdx.x = warp % each * WARP + lane;
            shuffles[lane].clear();
            thread();
            require(shuffles[lane].size() == shuffles[WARP - 1].size(), "a warp diverges at a shuffle");
        }
    }
}

void synchronize(void *stream) {
    for (const auto &work : queues[stream]) work();
    queues[stream].clear();
}

// The driver's interface

int cuInit(unsigned flags) {
    REFUSE(failures[__func__], failures[__func__]);
    REFUSE(flags, INVALID_VALUE);
    initialized = true;
    return SUCCESS;
}

int cuGetErrorString(int error, const char **text) {
    *text = error == INVALID_IMAGE ? "invalid kernel image" : nullptr;
    return *text ? SUCCESS : INVALID_VALUE;
}

int cuGetErrorName(int error, const char **name) {
    REFUSE(failures[__func__], failures[__func__]);
#define NAMED(result) error == result ? "CUDA_ERROR_" #result :
    *name = NAMED(INVALID_VALUE) NAMED(OUT_OF_MEMORY) NAMED(NOT_INITIALIZED) NAMED(INVALID_DEVICE) NAMED(INVALID_IMAGE)
        NAMED(INVALID_CONTEXT) NAMED(INVALID_HANDLE) NAMED(NOT_FOUND) NAMED(ILLEGAL_ADDRESS)
        NAMED(LAUNCH_OUT_OF_RESOURCES) nullptr;
    return *name ? SUCCESS : INVALID_VALUE;
}

int cuDeviceGet(int *device, int ordinal) {
    ENTER;
    REFUSE(ordinal < 0 || ordinal >= CARDS, INVALID_DEVICE);
    *device = FIRST_HANDLE + ordinal;
    return SUCCESS;
}

int cuDevicePrimaryCtxRetain(Context **context, int device) {
    ENTER;
    REFUSE(device < FIRST_HANDLE || device >= FIRST_HANDLE + CARDS, INVALID_DEVICE);
    *context = &primary[device - FIRST_HANDLE];
    (*context)->retained = true;
    return SUCCESS;
}

int cuCtxPushCurrent_v2(Context *context) {
    ENTER;
    REFUSE(context < primary || context >= primary + CARDS || !context->retained, INVALID_CONTEXT);
    contexts.push_back(context);
    pushes++;
    return SUCCESS;
}

int cuCtxGetCurrent(Context **context) {
    ENTER;
    *context = current();
    return SUCCESS;
}

int cuCtxSynchronize() {
    ENTER;
    REFUSE(!current(), INVALID_CONTEXT);
    for (const auto &queue : queues) synchronize(queue.first);
    return SUCCESS;
}

int cuMemHostAlloc(void **memory, size_t size, unsigned flags) {
    ENTER;
    REFUSE(!current(), INVALID_CONTEXT);
    REFUSE(!size || flags & ~7u, INVALID_VALUE);
    *memory = memset(aligned_alloc(4096, (size + 4095) / 4096 * 4096), 0xff, size);
    pinned_blocks++;
    return SUCCESS;
}

int cuMemFreeHost(void *memory) {
    ENTER;
    REFUSE(!current(), INVALID_CONTEXT);
    free(memory);
    pinned_blocks--;
    return SUCCESS;
}

int cuCtxPopCurrent_v2(Context **context) {
    ENTER;
    REFUSE(!current(), INVALID_CONTEXT);
    if (context) *context = current();
    contexts.pop_back();
    return SUCCESS;
}

int cuModuleLoadData(Module **module, const Elf64_Ehdr *image) {
    ENTER;
    REFUSE(!current(), INVALID_CONTEXT);
    REFUSE(memcmp(image, ELFMAG, SELFMAG), INVALID_IMAGE);
    const ssize_t size = image->e_shoff + image->e_shnum * image->e_shentsize;
    const int file = memfd_create("module", 0);  // stays open, so that no later module has its path
    REFUSE(write(file, image, size) != size, OUT_OF_MEMORY);
    void *library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
    require(library, dlerror());
    *module = new Module{library, current()};
    return SUCCESS;
}

int cuModuleGetFunction(Function **function, Module *module, const char *name) {
    ENTER;
    REFUSE(module->context != current(), INVALID_CONTEXT);
    void *entry = dlsym(module->library, (std::string("enter_") + name).c_str());
    REFUSE(!entry, NOT_FOUND);
    *function = new Function{(Entry)entry, module};
    return SUCCESS;
}

int cuLaunchKernel(Function *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared, void *stream, uint64_t **given, void **extra) {
    ENTER;
    REFUSE(!current(), INVALID_CONTEXT);
    REFUSE(function->module->context != current() || stream != torch_stream, INVALID_HANDLE);
    REFUSE(current() != &primary[tensors_card], ILLEGAL_ADDRESS);
    REFUSE(!grid_x || grid_x > INT32_MAX || !block_x || block_x > 1024 || !given || extra, INVALID_VALUE);
    REFUSE(block_x > *(unsigned *)dlsym(function->module->library, "launch_bound"), LAUNCH_OUT_OF_RESOURCES);
    require(grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1 && !shared, "the shim has one dimension");
    require(block_x % WARP == 0, "a block ends in part of a warp");
    const std::vector<uint64_t> row(given[4], given[4] + *(unsigned *)dlsym(function->module->library, "row_cells"));
    auto thread = std::bind(function->entry, *given[0], *given[1], *given[2], *given[3], std::placeholders::_1);
    queues[stream].push_back([=] { run_grid(grid_x, block_x, [&] { thread(row.data()); }); });
    launches++;
    return SUCCESS;
}

// What torch does on a card. Memory is usable from its place in its stream's order, until it is given back there.

void *allocate(size_t size) {
    if (!size) return nullptr;
    void *memory = malloc(size);
    __asan_poison_memory_region(memory, size);
    queues[torch_stream].push_back([=] {
        __asan_unpoison_memory_region(memory, size);
        memset(memory, 0xff, size);  // NaN, so that reading what no kernel wrote shows
    });
    return memory;
}

void upload(void *memory, const char *contents, size_t size) {
    queues[torch_stream].push_back([=, copy = std::string(contents, size)] { memcpy(memory, copy.data(), size); });
}

void give_back(void *memory, void *stream) { queues[stream].push_back([=] { free(memory); }); }

void set_stream(void *stream) { torch_stream = stream; }
void *get_stream() { return torch_stream; }

// For tests

void fail(const char *function, int result) { failures[function] = result; }
int context_depth() { return contexts.size(); }
int current_card() { return current() ? current() - primary : -1; }
}
