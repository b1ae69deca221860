// This kernel finds the log-probabilities of a row's token and of its likeliest ones. Each row has a block, and a
// thread takes every RUNS-th token, so the order of the sum depends on the vocabulary alone.
#include "logits.cuh"

struct Args {
  const float* logits;
  const int* tokens;
  int* listed;      // [row][1 + num_top]
  float* logprobs;  // [row][1 + num_top]
  int* ranks;
  int vocab, num_top;
};

KERNEL(RUNS, 1) score(const Args a) {
  wait_and_release();
  const float* logits = a.logits + u64(blockIdx.x) * a.vocab;
  const int asked = a.tokens[blockIdx.x];
  const float asked_logit = logits[max(asked, 0)];
  u64 own_best = 0;
  int likelier = 0;
  _Pragma("unroll 16") for (int token = threadIdx.x; token < a.vocab; token += RUNS) {
    own_best = max(own_best, Candidate{logits[token], token}.rank());
    likelier += logits[token] > asked_logit;
  }
  likelier = block_reduce<false>(likelier);
  if (threadIdx.x == 0) a.ranks[blockIdx.x] = 1 + likelier;

  const float largest = Candidate::of_rank(block_reduce<true>(own_best)).score;
  float sum = 0;
  _Pragma("unroll 16") for (int token = threadIdx.x; token < a.vocab; token += RUNS) {
    sum += __expf(logits[token] - largest);
  }
  const float log_sum = logf(block_reduce<false>(sum));
  const auto list = [&](int place, Candidate candidate) {
    if (threadIdx.x) return;
    a.listed[blockIdx.x * (1 + a.num_top) + place] = candidate.token;
    a.logprobs[blockIdx.x * (1 + a.num_top) + place] = candidate.score - largest - log_sum;
  };
  list(0, {asked_logit, asked});

  // Once a thread's best token is listed, the whole block looks for that thread's next.
  NO_UNROLL for (int place = 1; place <= a.num_top; place++) {
    const u64 best = block_reduce<true>(own_best);
    list(place, Candidate::of_rank(best));
    const int owner = Candidate::of_rank(best).token % RUNS;
    u64 next = 0;
    for (int token = owner + RUNS * threadIdx.x; token < a.vocab; token += RUNS * RUNS) {
      if (const u64 rank = Candidate{logits[token], token}.rank(); rank < best) next = max(next, rank);
    }
    next = block_reduce<true>(next);
    if (threadIdx.x == owner) own_best = next;
  }
}
