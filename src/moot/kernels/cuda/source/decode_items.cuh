// Deals decode attention's work to the blocks.
//
// A run is up to RUN_ROWS consecutive rows of one request. A unit is a KV head, or one of its PARTS if too many queries
// share it. An item is one split of one unit, for all the rows of a run.
//
// A long request has an item for nearly every SM, so those items are dealt in turn. If it has several runs, their items
// for one split are neighbours. They then run at the same time, and L2 serves all but the first. The items of short
// requests are all one stripe long, so each block takes a range of them, and seldom needs other queries.
#pragma once
#include "split_sums.cuh"

constexpr int UNITS = KV_HEADS * PARTS, UNIT_HEADS = ceil_div(GROUP, PARTS);
// A lane has queries g and g + 8 of each 16. If no run has the second, the compiler drops the work on it.
constexpr int LANE_QUERIES = RUN_ROWS * UNIT_HEADS > 8 ? 2 : 1;

struct __align__(16) Item {
  int position, first_stripe;
  u16 slot, unit;
  u8 row, rows;  // an item without rows ends the block's list
  u8 earlier;    // the request has this many rows before the run

  DEVICE int kv_head() const { return unit / PARTS; }
  DEVICE int end() const { return position + rows; }

  // This pass computes the request's keys from this position on.
  DEVICE int fresh_from() const { return position - earlier; }

  // A run's queries are ordered as [row][head of the unit]. A unit's last part may name heads beyond its group.
  DEVICE int head_in_group(u32 query) const { return unit % PARTS * UNIT_HEADS + query % UNIT_HEADS; }
  DEVICE bool has_queries_of(const Item& other) const { return other.rows && row == other.row && unit == other.unit; }

  // Says whether any row may not see one of `count` keys.
  DEVICE bool hides_some(int first_key, int count) const {
    return first_key + count > position || (WINDOW && first_key < first_seen(end() - 1));
  }

  // The softmax belongs to 16 queries from `first_query` on, and to a tile from `first_key` on.
  DEVICE void mask(TileSoftmax<TILE>& softmax, u32 first_query, int first_key) const {
    UNROLL for (int r = 0; r < 2; r++) {
      const int own = position + (first_query + lane_id() / 4 + 8 * r) / UNIT_HEADS;
      softmax.mask(r, first_seen(own) - first_key, own + 1 - first_key);
    }
  }
};

// Writes an item's sums for 16 queries from `first_query` on.
template <int COLUMNS>
DEVICE void store_split(const Partials& partials, const Item& item, const SplitSums<COLUMNS>& sums, u32 first_query,
                        int first_column) {
  const int split = u32(item.first_stripe) % MAX_SPLITS;
  UNROLL for (int r = 0; r < LANE_QUERIES; r++) {
    const u32 query = first_query + lane_id() / 4 + 8 * r, row = query / UNIT_HEADS;
    const int head = item.head_in_group(query), index = (item.row + row) * HEADS + item.kv_head() * GROUP + head;
    if (row < item.rows && head < GROUP) sums.store(r, partials, index * MAX_SPLITS + split, first_column);
  }
}

// Points to one stripe of one of the block's items, which lie in shared memory.
struct Cursor {
  const Item* item;
  int stripe;

  DEVICE explicit Cursor(const Item* item) : item(item), stripe(item->first_stripe) {}
  DEVICE bool is_done() const { return item->rows == 0; }
  DEVICE int first_key() const { return stripe * STRIPE; }
  DEVICE bool ends_item() const { return (stripe + MAX_SPLITS) * STRIPE >= item->end(); }

  DEVICE void advance() {
    if (ends_item()) *this = Cursor(item + 1);
    else stripe += MAX_SPLITS;
  }
};

// Works out the block's items. It needs shared memory only while it does.
class Dealer {
 public:
  // The block's threads call this together. Synchronize them afterwards.
  DEVICE void deal(const Rows& rows, Item (&items)[MAX_ITEMS + 1], int warp, int warps) {
    if (deal_lone_run(rows, items)) return;
    if (warp == 0) count_items(rows);
    __syncthreads();

    // The first block on each SM starts early, beside the kernel before, so it takes one more short item.
    const u32 block = blockIdx.x, blocks = gridDim.x, early = min(short_items, u32(SMS));
    const u32 each = (short_items - early) / blocks, extra = (short_items - early) % blocks;
    const int own_long = (long_items + blocks - 1 - block) / blocks;
    const int first_short = min(block, early) + block * each + min(block, extra);
    const int count = own_long + (block < early) + each + (block < extra);
    NO_UNROLL for (int i = warp; i < count; i += warps) {
      items[i] = find(i < own_long, i < own_long ? block + i * blocks : first_short + i - own_long);
    }
    if (threadIdx.x == 0) items[count] = {};
  }

 private:
  // Each row has one of these, but only a request's first row has items.
  struct __align__(16) Request {
    int position, slot;
    u16 rows, is_long, first_item, items;

    DEVICE Stripes stripes() const { return Stripes::of(position, position + rows - 1); }
  };

  Request requests[MAX_ROWS];
  u32 long_items, short_items;

  // A pass that is one run needs no counting, so its first fetch starts sooner.
  static DEVICE bool deal_lone_run(const Rows& rows, Item* items) {
    if (rows.count > RUN_ROWS) return false;
    const int position = rows.positions[0], slot = rows.slots[0];
    if (rows.slots[rows.count - 1] != slot) return false;
    const Stripes stripes = Stripes::of(position, position + rows.count - 1);
    const int split = blockIdx.x / UNITS;
    const u8 count = split < stripes.splits() ? rows.count : 0;
    items[0] = {position, stripes.first + split, u16(slot), u16(blockIdx.x % UNITS), 0, count, 0};
    items[1] = {};
    return true;
  }

  DEVICE void count_items(const Rows& rows) {
    UNROLL for (int first = 0; first < MAX_ROWS; first += 32) {
      const int row = first + lane_id();
      requests[row] = row < rows.count ? Request{rows.positions[row], rows.slots[row]} : Request{0, -1};
    }
    __syncwarp();
    u32 total = 0;  // the items of long requests count in the upper half, and the others in the lower
    NO_UNROLL for (int first = 0; first < rows.count; first += 32) {
      const int row = first + lane_id();
      Request& request = requests[row];
      const bool opens = row < rows.count && (row == 0 || requests[row - 1].slot != request.slot);
      int count = 0;
      NO_UNROLL while (opens && row + count < rows.count && requests[row + count].slot == request.slot) count++;
      request.rows = count;
      request.is_long = request.stripes().count() > MAX_SPLITS;
      request.items = UNITS * request.stripes().splits() * ceil_div(count, RUN_ROWS);
      const int half = request.is_long ? 16 : 0;
      u32 sum = u32(request.items) << half;
      UNROLL for (int step = 1; step < 32; step *= 2) {
        const u32 earlier = __shfl_up_sync(~0u, sum, step);
        if (lane_id() >= step) sum += earlier;
      }
      request.first_item = ((total + sum) >> half) - request.items;
      total += __shfl_sync(~0u, sum, 31);
    }
    long_items = total >> 16;
    short_items = total & 0xffff;
  }

  // Returns the `index`-th of the long requests' items, or of the short ones'. All lanes must call it.
  DEVICE Item find(bool is_long, int index) const {
    int opener = 0;
    UNROLL for (int first = 0; first < MAX_ROWS; first += 32) {
      const Request request = requests[first + lane_id()];
      const bool has_item = request.is_long == is_long && u32(index - request.first_item) < request.items;
      if (const u32 lanes = __ballot_sync(~0u, has_item)) opener = first + __ffs(lanes) - 1;
    }
    const Request request = requests[opener];

    // A long request's items are ordered [unit][split][run], and a short one's [run][unit][split].
    const u32 offset = index - request.first_item;
    const u32 inner = is_long ? ceil_div(request.rows, RUN_ROWS) : request.stripes().splits();
    const u32 outer = offset / inner, rest = offset % inner;
    const int split = is_long ? outer % MAX_SPLITS : rest, unit = is_long ? outer / MAX_SPLITS : outer % UNITS;
    const int earlier = RUN_ROWS * (is_long ? rest : outer / UNITS), rows = min(RUN_ROWS, request.rows - earlier);
    return {request.position + earlier, request.stripes().first + split, u16(request.slot), u16(unit),
            u8(opener + earlier), u8(rows), u8(earlier)};
  }
};
