/* Runs every sweep of every tensor in the table. Which thread takes a tile never changes what the tile gives. */
#define LEAST_SHARED 12288 /* elements; for fewer, waking a thread costs more than it saves */
#define AHEAD 3 /* tensors */

static const struct {
    void (*tile)(const i64 *, i64, const real *, char *, i64, int);
    int ends;
} SWEEPS[] = {EACH_SWEEP};
#define SWEEP_COUNT (int)(sizeof SWEEPS / sizeof *SWEEPS)

static i64 tiles_of(const i64 *table, i64 count, i64 tensor, int sweep) {
    const i64 *ends = &FIELD(SWEEPS[sweep].ends);
    return ends[tensor] - (tensor ? ends[tensor - 1] : 0);
}

static i64 size_of(const i64 *table, i64 count) { return FIELD(DUE) * FIELD(ROWS) * FIELD(COLUMNS) * UNROLLED; }

/* One sweep after another, while the tensor is still in this core's cache. */
static void run_alone(const i64 *table, i64 count, const real *numbers, char *scratch, i64 tensor) {
    /* A small tensor takes less time than its first bytes take to arrive. */
    for (int column = FIRST_ADDRESS; tensor + AHEAD < count && column < CELLS; column++)
        __builtin_prefetch((const void *)(&FIELD(column))[tensor + AHEAD]);
    if (!(&FIELD(DUE))[tensor]) return;
    for (int sweep = 0; sweep < SWEEP_COUNT; sweep++)
        for (i64 tile = 0, tiles = tiles_of(table, count, tensor, sweep); tile < tiles; tile++)
            SWEEPS[sweep].tile(table + tensor, count, numbers, scratch, tile, 0);
}

/* The arguments come in one block, as Python takes longer to convert five than a small tensor takes to step. */
void run(const i64 *arguments) {
    const i64 *table = (const i64 *)arguments[0], count = arguments[1];
    const real *numbers = (const real *)arguments[2];
    char *scratch = (char *)arguments[3];
    const int threads = (int)arguments[4];
    i64 total = 0;
    for (i64 tensor = 0; tensor < count; tensor++) total += size_of(table + tensor, count);
    if (threads == 1 || total < LEAST_SHARED) {
        for (i64 tensor = 0; tensor < count; tensor++) run_alone(table, count, numbers, scratch, tensor);
        return;
    }
    /* A tensor that could leave the other threads waiting is shared among them all. */
    const i64 large = total / threads / 16 > LEAST_SHARED ? total / threads / 16 : LEAST_SHARED;
#pragma omp parallel num_threads(threads)
    {
        for (i64 tensor = 0; tensor < count; tensor++) {
            if (size_of(table + tensor, count) < large) continue;
            for (int sweep = 0; sweep < SWEEP_COUNT; sweep++) {
                const i64 tiles = tiles_of(table, count, tensor, sweep);
#pragma omp for schedule(static) nowait
                for (i64 tile = 0; tile < tiles; tile++)
                    SWEEPS[sweep].tile(table + tensor, count, numbers, scratch, tile, 0);
                if (sweep + 1 < SWEEP_COUNT) {
#pragma omp barrier
                }
            }
        }
#pragma omp for schedule(dynamic) nowait
        for (i64 tensor = 0; tensor < count; tensor++)
            if (size_of(table + tensor, count) < large) run_alone(table, count, numbers, scratch, tensor);
    }
}
