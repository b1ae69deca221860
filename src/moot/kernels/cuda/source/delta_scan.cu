// This kernel runs prefill's recurrence on the tensor cores, a tile of tokens at a time. The state stays in float32,
// and is rounded only as an operand. SCAN_WARPS of a block keep some columns of a head's matrix in registers, and take
// the segments in order. As many again fetch later tiles into a ring of STAGES. The grid is (a head's blocks, value
// heads).
#include "delta_segments.cuh"

constexpr int THREADS = 32 * SCAN_WARPS, BLOCK_COLUMNS = 16 * SCAN_WARPS;

struct Token {
  Half key[KEY_DIM], query[KEY_DIM];
  float values[BLOCK_COLUMNS];
  Factors factors;
};

static_assert(sizeof(Token) % 32 == 16, "eight tokens' rows must lie in different banks");

// Holds a product of 16 columns of the state with 16 of its rows, or with 16 tokens, as two results of `mma`. A lane's
// columns are 2g and 2g + 1, in place of `mma`'s g and g + 8, so that it loads and stores them as pairs.
struct Square {
  float sums[2][4];

  DEVICE void round_into(u32 (&a)[4]) const {
    UNROLL for (int i = 0; i < 4; i++) a[i] = to_pair<WIDE_RANGE>(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
  }

  // B has a row of 16 values for each token. It is summed along those rows, or else OVER_TOKENS.
  template <bool OVER_TOKENS = false>
  DEVICE void add_product(const u32 (&a)[4], const Half* row) {
    u32 b[4];
    load_matrices<OVER_TOKENS>(b, row + lane_id() / 8 % 2 * 8);
    mma<WIDE_RANGE>(sums[0], a, b[0], b[OVER_TOKENS ? 2 : 1]);
    mma<WIDE_RANGE>(sums[1], a, b[OVER_TOKENS ? 1 : 2], b[3]);
  }

  // Calls `visit(token, half, at)` for this lane's tokens, whose sums are at [half][at] and [half][at + 2].
  template <class Visit>
  static DEVICE void for_my_tokens(Visit visit) {
    UNROLL for (int i = 0; i < 4; i++) visit(i / 2 * 8 + lane_id() % 4 * 2 + i % 2, i / 2, i % 2);
  }
};

// Holds a warp's 16 columns of a head's matrix.
struct Columns {
  static constexpr int STEPS = KEY_DIM / 16;
  Square squares[STEPS];

  static DEVICE int own_column() { return 16 * warp_id() + lane_id() / 4 * 2; }

  // Calls `visit(sums, place)` for each of this lane's blocks of two rows and two columns.
  template <class Visit>
  DEVICE void for_my_quads(float* matrix, Visit visit) {
    const int column = BLOCK_COLUMNS * blockIdx.x + own_column();
    UNROLL for (int n = 0; n < 2 * STEPS; n++) {
      visit(squares[n / 2].sums[n % 2], quad_at(matrix, 8 * n + lane_id() % 4 * 2, column));
    }
  }

  DEVICE void load(float* matrix) {
    for_my_quads(matrix, [](float* sums, const float4* from) {
      const float4 quad = __ldcg(from);
      sums[0] = quad.x, sums[1] = quad.y, sums[2] = quad.z, sums[3] = quad.w;
    });
  }

  DEVICE void store(float* matrix) {
    for_my_quads(matrix, [](const float* sums, float4* to) { *to = {sums[0], sums[1], sums[2], sums[3]}; });
  }

  // Takes the state through a tile, and writes the outputs of its first `count` tokens.
  DEVICE void advance(const Token* tokens, int count, float* out) {
    const Token& supplied = tokens[lane_id() % 8 + lane_id() / 16 * 8];  // whose rows this lane gives `load_matrices`
    Square errors = {}, outputs = {}, updates = {};
    u32 a[4];
    UNROLL for (int step = 0; step < STEPS; step++) {
      squares[step].round_into(a);
      if (!MAMBA) errors.add_product(a, supplied.key + 16 * step);
      outputs.add_product(a, supplied.query + 16 * step);
    }
    Square::for_my_tokens([&](int token, int half, int at) {
      const Factors& factors = tokens[token].factors;
      const float2 pair = pair_at(tokens[token].values + own_column());
      UNROLL for (int side = 0; side < 2; side++) {
        const float value = side ? pair.y : pair.x;
        float &error = errors.sums[half][at + 2 * side], &output = outputs.sums[half][at + 2 * side];
        error = MAMBA ? value : fmaf(-factors.decay, error, value);
        output = MAMBA ? fmaf(factors.decay, output, factors.skip * value) : factors.decay * output;
      }
    });
    errors.round_into(a);
    updates.add_product(a, supplied.factors.update);
    outputs.add_product(a, supplied.factors.output);

    updates.round_into(a);
    const float tile_decay = tokens[0].factors.tile_decay;
    UNROLL for (int step = 0; step < STEPS; step++) {
      UNROLL for (int i = 0; i < 8; i++) squares[step].sums[i / 4][i % 4] *= tile_decay;
      squares[step].add_product<true>(a, supplied.key + 16 * step);
    }
    Square::for_my_tokens([&](int token, int half, int at) {
      const float2 pair = {outputs.sums[half][at], outputs.sums[half][at + 2]};
      if (token < count) *reinterpret_cast<float2*>(out + token * VALUES + own_column()) = pair;
    });
  }
};

DEVICE Token* stage_of(u32 tile) { return reinterpret_cast<Token*>(shared_memory()) + tile % STAGES * TILE; }
DEVICE int first_value() { return blockIdx.y * VALUE_DIM + blockIdx.x * BLOCK_COLUMNS; }

// Both halves of the block meet here before each tile, and after each segment.
DEVICE void meet() { fixed_barrier<2 * THREADS, 0>(); }

// Copies BYTES into one field of each of a tile's tokens. Those past `count` get zeros.
template <int BYTES>
DEVICE void fetch_field(void* field, const void* from, int row_bytes, int count) {
  constexpr int PIECES = BYTES / 16;
  UNROLL for (int first = 0; first < TILE * PIECES; first += THREADS) {
    const int piece = first + threadIdx.x % THREADS, token = piece / PIECES, offset = piece % PIECES * 16;
    if (TILE * PIECES % THREADS && token >= TILE) break;
    copy16_or_zero(static_cast<char*>(field) + token * int(sizeof(Token)) + offset,
                   static_cast<const char*>(from) + (token * row_bytes + offset), token < count);
  }
}

DEVICE void fetch_segment(const Prepared& tokens, const StateSegment& segment) {
  const int head = blockIdx.y;
  NO_UNROLL for (int tile = 0; tile < ceil_div(segment.length, TILE) + STAGES - 1; tile++) {
    if (tile >= STAGES - 1) {
      await_copies<STAGES - 2>();
      meet();
    }
    if (const int left = segment.length - tile * TILE; left > 0) {
      Token* to = stage_of(tile);
      const u64 row = segment.row + tile * TILE;
      const Factors* factors = tokens.factors + row * VALUE_HEADS + head;
      fetch_field<4 * KEY_DIM>(to->key, tokens.key(row, key_head_of(head)), 4 * KEY_HEADS * KEY_DIM, left);
      fetch_field<4 * BLOCK_COLUMNS>(to->values, tokens.values + row * VALUES + first_value(), 4 * VALUES, left);
      fetch_field<sizeof(Factors)>(&to->factors, factors, sizeof(Factors) * VALUE_HEADS, left);
    }
    commit_copies();
  }
}

DEVICE void scan_segment(const Args& a, const StateSegment& segment) {
  Columns state = {};
  if (segment.source >= 0) state.load(a.layer.matrix(segment.source, blockIdx.y));
  float* out = a.tokens.values + u64(segment.row) * VALUES + first_value();
  NO_UNROLL for (int tile = 0; tile * TILE < segment.length; tile++, out += TILE * VALUES) {
    meet();
    state.advance(stage_of(tile), segment.length - tile * TILE, out);
  }
  float* matrix = a.layer.matrix(segment.target, blockIdx.y);
  state.store(matrix);
  if (blockIdx.x == 0 && threadIdx.x == 0) matrix[LOG_START] = 0;
}

KERNEL(2 * THREADS, 1) delta_scan(const Args a) {
  wait_and_release();
  const bool fetches = uniform_warp_id() >= SCAN_WARPS;
  NO_UNROLL for (int index = 0; index < a.segments.count; index++) {
    if (fetches) fetch_segment(a.tokens, a.segments.each[index]);
    else scan_segment(a, a.segments.each[index]);
    meet();
  }
}
