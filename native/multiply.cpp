#include "multiply.h"

#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>

#include <algorithm>
#include <atomic>

namespace ovswap {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kWorthSharing = 1 << 14;  // Activations. Fewer are rounded before a thread wakes.

size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

// Each thread works through a run of neighbouring tasks, which is what prefetching needs, and then
// helps with the others' runs, since a laptop's cores are not all as fast.
template <class Work>
void share_among_threads(size_t tasks, const Work& work) {
    struct Run {
        std::atomic<size_t> taken{0};
        char own_cache_lines[120];
    };
    const size_t threads = std::min<size_t>(tasks, tbb::this_task_arena::max_concurrency());
    std::vector<Run> runs(threads);
    const auto take_tasks = [&](size_t thread) {
        for (size_t turn = 0; turn < threads; turn++) {
            const size_t run = (thread + turn) % threads;
            const size_t first = tasks * run / threads, count = tasks * (run + 1) / threads - first;
            for (size_t at = runs[run].taken++; at < count; at = runs[run].taken++)
                work(first + at);
        }
    };
    tbb::parallel_for(size_t{0}, threads, take_tasks, tbb::static_partitioner());
}

}  // namespace

void multiply(const VectorKernel& kernel, const float* input, size_t tokens,
              const std::vector<Product>& products) {
    if (!tokens) return;
    const Matrix& layout = products.front().matrix;
    const size_t group_blocks = divide_up(layout.group, block_length(layout));
    const size_t row_blocks = layout.width / layout.group * group_blocks;
    // Kept between calls, because fresh memory would cost a page fault for every hundred blocks.
    thread_local std::vector<Block> blocks;
    thread_local std::vector<int8_t> lone_codes;
    const size_t token_blocks = divide_up(row_blocks, kPanelBlocks) * kPanelBlocks;
    blocks.resize(std::max(blocks.size(), token_blocks * tokens));
    lone_codes.resize(
        std::max(lone_codes.size(), token_blocks * sizeof(Block::codes) + kAlignment));
    int8_t* aligned = lone_codes.data() +
                      (kAlignment - reinterpret_cast<uintptr_t>(lone_codes.data()) % kAlignment);
    const Activations activations = {blocks.data(), aligned, tokens, group_blocks, row_blocks};
    size_t tiles = 0;
    for (const Product& each : products) tiles += divide_up(each.matrix.rows, kernel.tile_rows);

    const auto round = [&](size_t token) { kernel.round(layout, activations, token, input); };
    const auto multiply_tile = [&](size_t tile) {
        const Product* product = products.data();
        for (; tile * kernel.tile_rows >= product->matrix.rows; product++) {
            tile -= divide_up(product->matrix.rows, kernel.tile_rows);
        }
        kernel.multiply_tile(product->matrix, activations, tile * kernel.tile_rows,
                             product->output);
    };
    // While it waits, this thread must not take up another product, which would reuse `blocks`.
    tbb::this_task_arena::isolate([&] {
        if (tokens > 1 && tokens * layout.width >= kWorthSharing)
            share_among_threads(tokens, round);
        else
            for (size_t token = 0; token < tokens; token++) round(token);
        share_among_threads(tiles, multiply_tile);
    });
}

}  // namespace ovswap
