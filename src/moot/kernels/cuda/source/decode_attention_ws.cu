// This is decode attention for long runs of rows, on Hopper and over the 8-bit cache. A run has up to 128 queries,
// and each consumer multiplies 64 of them with wgmma. It gives the bits of decode_attention: the integer products are
// exact, and all else goes through the same code in the same order.
//
// prefill_store comes just before. It encodes the queries, and puts the pass's keys and values in the cache.
#include "decode_items.cuh"
#include "int8_pipeline.cuh"

struct Args {
  const char* queries;
  const Half* query_scales;
  Cache cache;
  Rows rows;
  Partials partials;
  float score_scale;  // this is the softmax scale, over ln 2
};

static_assert(CONSUMERS == 2 && PARTS == 1 && TILE_GROUP * TILE == STEP_KEYS, "a step is one group of tiles");

DEVICE Item (&items())[MAX_ITEMS + 1] { return *reinterpret_cast<Item(*)[MAX_ITEMS + 1]>(&pipeline() + 1); }

// Finds this thread's key in each step. It reads a page's number two steps ahead, and the scales one step ahead.
class KeyReader {
 public:
  struct Key {
    int page, head;  // the head is negative after the last step
    Half key_scale, value_scale;
  };

  DEVICE explicit KeyReader(const Args& a) : a(a), ahead(items()), later(look_up()) { next(); }

  DEVICE Key next() {
    const Key current = following;
    following = later;
    if (later.head >= 0) {
      const Half* scales = a.cache.scales_of(later.page, later.head) + member_id() % PAGE;
      following.key_scale = __ldcg(scales);
      following.value_scale = __ldcg(scales + PAGE);
    }
    later = look_up();
    return current;
  }

 private:
  const Args& a;
  Cursor ahead;
  int within = 0;  // the stripe has this many keys before the step
  Key later, following = {};

  DEVICE Key look_up() {
    const Item item = *ahead.item;
    if (item.rows == 0) return {0, -1};
    const int first_key = ahead.first_key() + within;
    if (first_key + STEP_KEYS > item.fresh_from()) wait_for_previous_kernel();  // older pages may be read before
    within = (within + STEP_KEYS) % STRIPE;
    if (within == 0) ahead.advance();
    const int key = max(min(first_key + member_id(), item.end() - 1), first_seen(item.position));
    return {a.rows.pages_of_slot(item.slot)[key / PAGE], item.kv_head()};
  }
};

DEVICE void produce(const Args& a) {
  KeyReader reader(a);
  NO_UNROLL for (u32 step = 0;; step++) {
    const KeyReader::Key key = reader.next();
    if (key.head < 0) return;
    pipeline().fill(step, a.cache.keys_of(key.page, key.head), key.key_scale, key.value_scale);
  }
}

class Consumer {
 public:
  DEVICE Consumer(const Args& a, int index) : a(a), index(index), products(index), turns(index, 4) {}

  DEVICE void run() {
    wait_and_release();
    NO_UNROLL for (Cursor at(items()); !at.is_done();) {
      const Item item = *at.item;
      const bool has_queries = item.rows * GROUP > 64 * index;
      if (has_queries && (at.item == items() || !at.item[-1].has_queries_of(item))) load_queries(item);
      SplitSums<WIDTH> sums;
      NO_UNROLL for (bool is_last = false; !is_last; at.advance()) {
        NO_UNROLL for (int within = 0; within < STRIPE; within += STEP_KEYS, step++) {
          if (has_queries) add_step(sums, item, at.first_key() + within);
          else skip_step();
        }
        is_last = at.ends_item();
      }
      store_split(a.partials, item, sums, 16 * warp_id(), 0);
    }
    turns.end(index);
  }

 private:
  using Softmax = TileSoftmax<TILE>;
  const Args& a;
  const int index;
  const Products products;
  const Turns<> turns;
  float query_scales[2] = {};
  u32 step = 0;

  static DEVICE int own_query(int r) { return 16 * warp_id() + lane_id() / 4 + 8 * r; }

  DEVICE void load_queries(const Item& item) {
    const auto index_of = [&](int query) {
      query = min(query, item.rows * GROUP - 1);
      return (item.row + query / GROUP) * HEADS + item.kv_head() * GROUP + query % GROUP;
    };
    const Half scales[2] = {a.query_scales[index_of(own_query(0))], a.query_scales[index_of(own_query(1))]};
    group_barrier<WARPGROUP_THREADS>(index);  // every warp is done with the queries before
    pipeline().load_queries(index, [&](int i) { return a.queries + index_of(64 * index + i) * WIDTH; });
    UNROLL for (int r = 0; r < 2; r++) query_scales[r] = Int8Scale::value_of(scales[r]) * a.score_scale;
  }

  DEVICE void skip_step() const {
    pipeline().keys.take(step);
    pipeline().keys.give_back(step);
    pipeline().values.take(step);
    pipeline().values.give_back(step);
  }

  DEVICE void add_step(SplitSums<WIDTH>& sums, const Item& item, int first_key) const {
    const TokenScales* scales = pipeline().scales[step % STAGES];
    int scores[STEP_KEYS / 2];
    pipeline().keys.take(step);
    products.with_keys(scores, step);
    pipeline().values.take(step);
    wgmma_wait<0>();
    pin(scores);

    const auto half = [&](int i) { return Softmax(scores + i * TILE / 2, query_scales, scales + i * TILE / 4); };
    Softmax softmaxes[2] = {half(0), half(1)};
    if (item.hides_some(first_key, STEP_KEYS)) {
      UNROLL for (int i = 0; i < 2; i++) item.mask(softmaxes[i], 16 * warp_id(), first_key + i * TILE);
    }
    UNROLL for (int i = 0; i < 2; i++) softmaxes[i].find_references();
    const bool takes_turns = item.rows * GROUP > 64;  // Otherwise the second consumer has no queries.
    if (takes_turns) turns.take();
    UNROLL for (int i = 0; i < 2; i++) softmaxes[i].exponentiate();
    u32 weights[2][Softmax::STEPS][4];
    float totals[2][2];
    UNROLL for (int i = 0; i < 2; i++) softmaxes[i].weigh(weights[i], totals[i], scales + i * TILE / 4);

    // Narrow heads leave registers for both tiles' products at once.
    constexpr int AT_ONCE = WIDTH <= 128 ? 2 : 1, COUNT = 2 * WIDTH / COLUMNS;
    int values[AT_ONCE][COLUMNS / 2];
    const auto start = [&](int n) {
      products.with_values(values[n % AT_ONCE], weights[n % 2], step, n % 2 * TILE, n / 2 * COLUMNS);
    };
    UNROLL for (int n = 0; n < AT_ONCE; n++) start(n);
    if (takes_turns) turns.pass();
    pipeline().keys.give_back(step);
    TileSummary summaries[2];
    float factors[2][2];
    UNROLL for (int i = 0; i < 2; i++) summaries[i] = summarize(softmaxes[i], totals[i]);
    sums.begin(summaries, factors);
    UNROLL for (int i = 0; i < 2; i++) add_zero_points(sums, weights[i], factors[i]);
    UNROLL for (int n = 0; n < COUNT; n++) {
      if (n >= AT_ONCE) start(n);
      if (n + 1 < AT_ONCE) wgmma_wait<1>();
      else wgmma_wait<0>();
      pin(values[n % AT_ONCE]);
      if (n + 1 == COUNT) pipeline().values.give_back(step);
      sums.add(n / 2 * COLUMNS, values[n % AT_ONCE], factors[n % 2]);
    }
    pin(weights);
  }

  // The two queries' sums of weights fit in the halves of one word.
  static DEVICE void add_zero_points(SplitSums<WIDTH>& sums, const u32 (&weights)[2][4], const float (&factors)[2]) {
    int counts[2] = {};
    UNROLL for (int i = 0; i < 8; i++) {
      counts[i % 2] = dot_bytes<true>(weights[i / 4][i % 4], 0x01010101, counts[i % 2]);
    }
    const int both = warp_sum<4>(counts[0] | counts[1] << 16);
    sums.add_zero_point(0, VALUE_ZERO * (both & 0xffff), factors);
    sums.add_zero_point(1, VALUE_ZERO * (both >> 16), factors);
  }
};

KERNEL(WS_THREADS, 1) decode_attention_ws(const Args a) {
  pipeline().open();
  static_assert(sizeof(Dealer) <= sizeof(Pipeline::queries), "the dealer borrows the memory of the queries");
  reinterpret_cast<Dealer*>(pipeline().queries)->deal(a.rows, items(), uniform_warp_id(), WS_THREADS / 32);
  __syncthreads();
  if (items()[0].rows == 0) return;
  divide_labour<40>([&] { produce(a); }, [&](int index) { Consumer(a, index).run(); });
}
