// This is DeltaNet's decode. Its grid is (value heads x strips, rows). The blocks of a sequence's first row take all of
// its rows. Each warp prepares one of WARPS tokens, and then all the warps take their columns through those tokens.
//
// While the kernel before still runs, a block fetches its state and replays the logged drafts that were accepted. Both
// the replay and the new rows go through the same instructions, so they round alike.
//
// What several blocks read is overwritten by the last of them to finish. The last block of a value head norms its
// outputs, and writes its history and its part of the log. The last block of a key head logs its q and k.
// Mamba-2's norm covers several heads, so it is left to mamba_finish.
#include "delta_step.cuh"

struct Args {
  Layer layer;
  const int *slots, *positions, *state_table;
  const float* norm_weight;
  float* reads;   // [row][VALUES]: the outputs before their norm
  int* arrivals;  // [row][VALUE_HEADS + KEY_HEADS]: zero between launches
  u32* out;
  int table_stride, max_drafts, rows;
  float eps;
};

constexpr int THREADS = 32 * WARPS;

// Counts the rows of the sequence that starts at row `first`. All lanes must call it.
DEVICE int sequence_length(const int* slots, int rows, int first) {
  int length = 0;
  UNROLL for (int row = lane_id(); row < MAX_ROWS + lane_id(); row += 32) {
    length += __popc(__ballot_sync(~0u, row < rows && slots[min(row, rows - 1)] == slots[first]));
  }
  return length;
}

// Moves the convolution's history past the first `count` rows of the log.
DEVICE void advance_history(float (*history)[CHANNELS], const float* log, int count, int head) {
  NO_UNROLL for (int channel = threadIdx.x; channel < CHANNELS; channel += THREADS) {
    const int part = min(channel / KEY_DIM, 2);
    const float* column = log + first_column(head, part) + channel - part * KEY_DIM;
    UNROLL for (int i = 0; i < PAST; i++) {
      const int at = count - PAST + i;
      history[i][channel] = at < 0 ? history[PAST + at][channel] : column[at * LOG_WIDTH];
    }
  }
}

// Copies WIDTH columns of `count` rows from the inputs to the log.
template <int WIDTH>
DEVICE void log_columns(float* log, const float* inputs, int count) {
  constexpr int PAIRS = WIDTH / 2, BATCH = 4;
  NO_UNROLL for (int first = threadIdx.x; first < count * PAIRS; first += BATCH * THREADS) {
    float2 pairs[BATCH];
    UNROLL for (int n = 0; n < BATCH; n++) {
      const int i = min(first + n * THREADS, count * PAIRS - 1);
      pairs[n] = pair_at(inputs + i / PAIRS * IN_WIDTH + i % PAIRS * 2);
    }
    UNROLL for (int n = 0; n < BATCH; n++) {
      const int i = first + n * THREADS;
      if (i < count * PAIRS) *reinterpret_cast<float2*>(log + i / PAIRS * LOG_WIDTH + i % PAIRS * 2) = pairs[n];
    }
  }
}

KERNEL_WITHIN(REGISTERS) delta_decode(const Args a) {
  __shared__ __align__(16) float history[TAPS][CHANNELS];
  __shared__ Token tokens[WARPS];
  const int head = blockIdx.x / STRIPS, strip = blockIdx.x % STRIPS, first = blockIdx.y, slot = a.slots[first];
  if (first > 0 && a.slots[first - 1] == slot) return;
  const int length = sequence_length(a.slots, a.rows, first), position = a.positions[first];
  const int num_logged = min(length - 1, a.max_drafts), num_committed = length - num_logged;
  const int state_slot = a.state_table[u64(slot) * a.table_stride];
  float* const matrix = a.layer.matrix(state_slot, head);
  float* const log = a.layer.log(state_slot);

  State state;
  state.load(matrix, strip);
  const int log_start = int(__ldcg(matrix + LOG_START));
  const int num_replayed = log_start ? max(0, min(position - log_start, a.max_drafts)) : 0;
  NO_UNROLL for (int i = 4 * threadIdx.x; i < PAST * CHANNELS; i += 4 * THREADS) {
    copy16(history[0] + i, matrix + MATRIX + i);
  }
  commit_copies();
  const auto own_index = [&](int n) { return n < V ? pair_index(n) : strip * STRIP + 2 * lane_id() % STRIP; };
  Filter filters[V + 1];  // of q and k, then of the strip's v
  UNROLL for (int n = 0; n <= V; n++) {
    filters[n].load(a.layer, first_column(head, n / 2) + own_index(n), n == V || has_pair(n));
  }
  const float decay_rate = a.layer.decay_rate[head], dt_bias = a.layer.dt_bias[head];
  const float skip = MAMBA ? a.layer.skip[head] : 0;
  const GatedNorm norm(a.norm_weight, a.eps);
  const int warp = uniform_warp_id();
  // This makes two loads, since one load through a pointer to either memory takes several times the instructions.
  const auto input = [&](const float* rows, int width, int at, int n, int index) {
    const float2 old = pair_at(history[PAST + min(at, 0)] + n / 2 * KEY_DIM + index);
    return at < 0 ? old : pair_at(rows + (first_column(head, n / 2) + index + at * width));
  };
  await_copies<0>();
  __syncthreads();

  NO_UNROLL for (bool replays = num_replayed > 0;; replays = false) {
    if (!replays) wait_and_release();
    const float* rows = replays ? log : a.layer.row(first);
    const int width = replays ? LOG_WIDTH : IN_WIDTH, count = replays ? num_replayed : length;
    NO_UNROLL for (int done = 0; done < count; done += WARPS) {
      if (const int at = done + warp; at < count) {
        const float* row_end = rows + (at + 1) * width;  // Both kinds of row end in b and a.
        const float b = row_end[head - 2 * VALUE_HEADS], step = row_end[head - VALUE_HEADS];
        float2 windows[V + 1][TAPS], x[V + 1];
        UNROLL for (int i = PAST; i >= 0; i--) {
          UNROLL for (int n = 0; n <= V; n++) windows[n][i] = input(rows, width, at - PAST + i, n, own_index(n));
        }
        UNROLL for (int n = 0; n <= V; n++) x[n] = filters[n](windows[n]);
        Token& token = tokens[warp];
        Gates gates = Gates::of(b, step, decay_rate, dt_bias, skip);
        gates.overlap = store_keys(x, token.keys);
        if (lane_id() < STRIP / 2) token.values[lane_id()] = x[V];
        if (lane_id() == 0) token.gates = gates;
      }
      __syncthreads();
      NO_UNROLL for (int at = done; at < min(done + WARPS, count); at++) {
        const float read = state.advance(tokens[at - done]);
        if (replays) continue;
        const int column = head * VALUE_DIM + strip * STRIP + State::own_column();
        if (lane_id() < 8) a.reads[(first + at) * VALUES + column] = read;
        if (num_logged && at == num_committed - 1) state.store(matrix, strip);
      }
      __syncthreads();
    }
    if (!replays) break;
    advance_history(history, log, num_replayed, head);
    __syncthreads();
  }

  // Thread 0 counts this block for its value head, and thread 32 counts it for its key head.
  int* arrivals = a.arrivals + first * (VALUE_HEADS + KEY_HEADS) + (warp ? VALUE_HEADS + key_head_of(head) : head);
  bool is_last = false;
  if (threadIdx.x == 0 || (threadIdx.x == 32 && num_logged)) {
    __threadfence();
    is_last = atomicAdd(arrivals, 1) + 1 == (warp ? GROUP * STRIPS : STRIPS);
    if (is_last) *arrivals = 0;
  }
  if (!num_logged) state.store(matrix, strip);  // It is stored here so that the fence does not wait for it.
  const float* drafts = a.layer.row(first + num_committed);
  if (num_logged && __syncthreads_count(is_last && warp)) {
    UNROLL for (int part = 0; part < 2; part++) {
      log_columns<KEY_DIM>(log + first_column(head, part), drafts + first_column(head, part), num_logged);
    }
  }
  if (!__syncthreads_count(is_last && !warp)) return;

  NO_UNROLL for (int at = warp; at < length; at += WARPS) {
    GatedNorm::Operands operands;
    if (!MAMBA) operands.load(a.reads + (first + at) * VALUES, a.layer.row(first + at), head);
    float2 last[6 * TAPS];
    UNROLL for (int i = 0; i < 6 * PAST; i++) {
      last[i] = input(a.layer.row(first), IN_WIDTH, at + 1 - PAST + i / 6, i % 6, pair_index(i % 6));
    }
    if (!MAMBA) norm.store<false>(operands, a.out + (first + at) * OUT_PAIRS, head);
    if (at != num_committed - 1) continue;
    UNROLL for (int i = 0; i < 6 * PAST; i++) {
      const int channel = i % 6 / 2 * KEY_DIM + pair_index(i % 6);
      *reinterpret_cast<float2*>(matrix + MATRIX + i / 6 * CHANNELS + channel) = last[i];
    }
  }
  if (threadIdx.x == 0) matrix[LOG_START] = num_logged ? position + num_committed : 0;
  log_columns<VALUE_DIM>(log + first_column(head, 2), drafts + first_column(head, 2), num_logged);
  NO_UNROLL for (int i = threadIdx.x; i < 2 * num_logged; i += THREADS) {
    const int gate = i % 2 * VALUE_HEADS + head;
    log[i / 2 * LOG_WIDTH + Z_START + gate] = drafts[i / 2 * IN_WIDTH + B_START + gate];
  }
}
