// The cache of experts: `look_up` decides what the slots hold, and the other kernels fill them from RAM.
//
// An expert's number is its rank plus the experts of all earlier layers. A slot is filled in chunks, which
// any block may claim, and is read only once all are copied. So a copy can stop anywhere and go on later.
#include "common.cuh"

constexpr int kChunkBytes = 32 << 10, kCopyThreads = 256, kBacklog = 8;
// Uses are counted with half-lives of 2 and of 32 tokens. A larger batch counts as this many, so that a
// prompt cannot flush the cache.
constexpr float kRecentTokens = 2, kLastingTokens = 32, kLastingWeight = 0.25f, kBatchTokens = 4;
constexpr unsigned kKept = ~0u;

// As slots.py writes them.
struct Slot {
  int expert;
  int claimed, copied;  // chunks
  int is_guess;         // it was filled for a guess, and is yet to be used
};

struct Queue {
  int turn;  // the first expert of the latest lookup
  int urgent, length;
  int has_cpu_work;
  int backlog[kBacklog];  // slots that nobody waits for
  int slots[1];           // the urgent ones, then guesses, then the backlog
};

// Microseconds. The CPU takes `cpu_start` once, `cpu_read` for an expert and `cpu_token` for each of its
// tokens.
struct Costs {
  float copy, cpu_start, cpu_read, cpu_token;
};

// One pool's part of one of a layer's stacks.
struct Segment {
  const byte* source;  // as if the stack began at rank 0
  int bytes, offset;   // of one expert, and where they go in a slot
};

template <class T>
__device__ inline T peek(const T& value) {
  return *static_cast<const volatile T*>(&value);
}

#ifdef THREADS
__device__ inline float score(float2 uses) { return uses.x + kLastingWeight * uses.y; }

// Whether a miss is copied. The dearest for the CPU are, for as long as the copies would end before it does.
__device__ inline bool is_copied(bool misses, float copy, float cpu, float own_score, float cpu_start) {
  __shared__ u64 keys[THREADS];
  __shared__ float2 costs[THREADS];
  __shared__ int count;
  __syncthreads();
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  const u64 key = u64(sort_key(cpu / copy)) << 32 | (sort_key(own_score) & ~1023u) | threadIdx.x;
  if (misses) {
    const int place = atomicAdd(&count, 1);
    keys[place] = key, costs[place] = {copy, cpu};
  }
  __syncthreads();
  float copying = 0, computing = cpu_start;
  for (int i = 0; misses && i < count; ++i) {
    if (keys[i] >= key) copying += costs[i].x;
    if (keys[i] <= key) computing += costs[i].y;
  }
  return misses && copying <= computing;
}

// Chunks that are already claimed land first, so none is written over the new expert's.
__device__ inline void reassign(Slot* slots, int* slot_of, int index, int expert, int chunks, bool is_guess) {
  Slot& slot = slots[index];
  const int claimed = min(atomicExch(&slot.claimed, chunks), chunks);
  slot_of[slot.expert] = -1;
  while (peek(slot.copied) < claimed) continue;
  slot_of[expert] = index;
  slot.expert = expert, slot.copied = 0, slot.is_guess = is_guess;
  __threadfence();
  atomicExch(&slot.claimed, 0);
}

// One block. A thread takes one expert of `count` from `first`, one of those that `guesses` are for, and
// SLOTS_PER_THREAD of the slots from `first_slot`. `table` gets each rank's slot, or -1 if the CPU computes
// it. Without `costs` every miss is copied, and there must be a slot for each expert and each guess.
// A guess's copy has `head_start` microseconds on the CPU. `totals` counts hits and misses.
extern "C" __global__ void __launch_bounds__(THREADS)
    look_up(const int* ranks, const int* guesses, int num_pairs, int top_k, int experts, int first, int count,
            int first_guess, int guess_count, int* slot_of, float2* uses, Slot* slots, int first_slot,
            int num_slots, int chunks, const Costs* costs, float head_start, int* table, Queue* queue,
            int* hints, int first_on_cpu, u64* totals, u64* host_totals) {
  __shared__ int tokens_of[2][THREADS], victims[2 * THREADS], live_tokens, num_requests, length, num_hints;
  __shared__ float needed[2 * THREADS];
  const int own = threadIdx.x;
  tokens_of[0][own] = tokens_of[1][own] = 0;
  if (own == 0) live_tokens = num_requests = length = num_hints = 0;

  // Only lookups write these, and the last one is long over. No load is under a branch, or each would wait
  // for the one before it.
  const int expert = first + min(own, count - 1), guess = first_guess + max(0, min(own, guess_count - 1));
  int slot = __ldcg(slot_of + expert), guess_slot = __ldcg(slot_of + guess);
  int waiting = __ldcg(queue->backlog + own % kBacklog);
  float2 own_uses = __ldcg(uses + expert);
  const float2 guess_uses = __ldcg(uses + guess);
  const bool was_guess = __ldcg(&slots[max(slot, 0)].is_guess) && slot >= 0;
  __syncthreads();
  await_previous_kernel();

  const int copied = __ldcg(&slots[max(slot, 0)].copied),
            guess_copied = __ldcg(&slots[max(guess_slot, 0)].copied);
  const int waiting_copied = __ldcg(&slots[max(waiting, 0)].copied);
  for (int pair = own; pair < num_pairs; pair += THREADS) {
    const int rank = ranks[pair], guess = guesses[pair];
    if (rank < 0) continue;
    if (pair % top_k == 0) atomicAdd(&live_tokens, 1);
    if (const unsigned place = rank - first % experts; place < count) atomicAdd(tokens_of[0] + place, 1);
    if (const unsigned place = guess - first_guess % experts; place < guess_count)
      atomicAdd(tokens_of[1] + place, 1);
  }
  const int lacking = slot < 0 ? chunks : chunks - copied;
  const int guess_lacking = guess_slot < 0 ? chunks : chunks - guess_copied;
  if (own >= kBacklog || waiting_copied == chunks) waiting = -1;
  __syncthreads();
  const int tokens = tokens_of[0][own], guessed = tokens_of[1][own];
  if (own < count && live_tokens) {
    const float span = fminf(live_tokens, kBatchTokens), added = tokens * span / live_tokens;
    own_uses = {own_uses.x * exp2f(-span / kRecentTokens) + added,
                own_uses.y * exp2f(-span / kLastingTokens) + added};
    uses[first + own] = own_uses;
  }
  if (tokens && was_guess) slots[slot].is_guess = 0;
  if (tokens) atomicAdd(totals + (lacking || was_guess), u64(tokens));

  const bool misses = tokens && lacking, guess_misses = guessed && guess_lacking;
  bool is_urgent = false, is_early = false, is_admitted = false;
  const bool any_misses = __syncthreads_count(misses || guess_misses);
  if (any_misses) {
    const Costs cost = costs ? *costs : Costs{1, infinity(), 1, 0};
    const float guess_score = score(guess_uses);
    int owners[SLOTS_PER_THREAD];
    float2 slot_uses[SLOTS_PER_THREAD];
#pragma unroll
    for (int i = 0; i < SLOTS_PER_THREAD; ++i)
      owners[i] = __ldcg(&slots[min(first_slot + i * THREADS + own, num_slots - 1)].expert);
#pragma unroll
    for (int i = 0; i < SLOTS_PER_THREAD; ++i) slot_uses[i] = __ldcg(uses + owners[i]);
    is_urgent = is_copied(misses, cost.copy * lacking / chunks, cost.cpu_read + tokens * cost.cpu_token,
                          score(own_uses), cost.cpu_start);
    is_early = is_copied(guess_misses, cost.copy * guess_lacking / chunks,
                         cost.cpu_read + guessed * cost.cpu_token, guess_score, cost.cpu_start + head_start);
    // What the CPU computes is copied afterwards, if it is used more than what it would replace.
    const int room = kBacklog - __syncthreads_count(waiting >= 0);
    is_admitted = misses && !is_urgent && atomicAdd(&length, 1) < room;

    int request = -1, guess_request = -1;
    if (is_urgent && slot < 0) needed[request = atomicAdd(&num_requests, 1)] = infinity();
    __syncthreads();
    if (is_early && guess_slot < 0) needed[guess_request = atomicAdd(&num_requests, 1)] = infinity();
    if (own == 0) length = 0;
    __syncthreads();
    if (is_admitted && slot < 0) needed[request = atomicAdd(&num_requests, 1)] = score(own_uses);
    __syncthreads();

    unsigned keys[SLOTS_PER_THREAD];
#pragma unroll
    for (int i = 0; i < SLOTS_PER_THREAD; ++i) {
      keys[i] = first_slot + i * THREADS + own < num_slots ? sort_key(score(slot_uses[i])) : kKept;
      const unsigned place = owners[i] - first, guess_place = owners[i] - first_guess;
      if ((place < count && tokens_of[0][place]) || (guess_place < guess_count && tokens_of[1][guess_place]))
        keys[i] = kKept;
    }
    for (int turn = 0; turn < num_requests; ++turn) {
      u64 coldest = 0;
#pragma unroll
      for (int i = 0; i < SLOTS_PER_THREAD; ++i)
        coldest = Max()(coldest, ~(u64(keys[i]) << 32 | i * THREADS + own));
      coldest = ~block_reduce<Max>(coldest);
      const int victim = coldest >> 32 < sort_key(needed[turn]) ? int(coldest) : -1;
#pragma unroll
      for (int i = 0; i < SLOTS_PER_THREAD; ++i)
        if (victim == i * THREADS + own) keys[i] = kKept;
      if (own == 0) victims[turn] = victim < 0 ? -1 : first_slot + victim;
    }
    __syncthreads();
    if (request >= 0 && (slot = victims[request]) >= 0)
      reassign(slots, slot_of, slot, first + own, chunks, false);
    if (guess_request >= 0 && (guess_slot = victims[guess_request]) >= 0)
      reassign(slots, slot_of, guess_slot, first_guess + own, chunks, true);
    is_urgent &= slot >= 0, is_admitted &= slot >= 0, is_early &= guess_slot >= 0;
    if (hints && guess_misses && !is_early)
      hints[atomicAdd(&num_hints, 1)] = first_guess % experts + own - first_on_cpu;
  }
  if (own < count) table[first % experts + own] = !lacking || is_urgent ? slot : -1;

  // Without a miss, the backlog is all that there is to copy.
  int urgent = 0, ahead = 0, on_cpu = 0;
  if (any_misses) {
    if (is_urgent) queue->slots[atomicAdd(&length, 1)] = slot;
    urgent = __syncthreads_count(is_urgent);
    if (is_early) queue->slots[atomicAdd(&length, 1)] = guess_slot;
    ahead = urgent + __syncthreads_count(is_early);
    on_cpu = __syncthreads_count(misses && !is_urgent);
  }
  if (own < kBacklog) queue->backlog[own] = -1;
  const int queued[] = {waiting, is_admitted ? slot : -1};
  for (const int index : queued) {
    __syncthreads();
    if (index < 0) continue;
    const int place = atomicAdd(&length, 1);
    queue->slots[place] = queue->backlog[place - ahead] = index;
  }
  __syncthreads();
  if (own) return;
  // The pass's last layer always waits for the CPU, which then cannot fall a pass behind.
  queue->turn = first, queue->urgent = urgent, queue->length = length;
  queue->has_cpu_work = on_cpu || host_totals;
  if (host_totals) __threadfence(), host_totals[0] = peek(totals[0]), host_totals[1] = peek(totals[1]);
}
#endif

// Copies one chunk of a slot, unless all are claimed or the queue's turn is no longer `turn`.
__device__ inline bool copy_chunk(Slot& slot, int chunks, const Queue* queue, int turn,
                                  const Segment* segments, int num_segments, int experts, byte* target) {
  __shared__ int chunk, expert;
  __syncthreads();
  if (threadIdx.x == 0) {
    chunk = peek(queue->turn) == turn ? atomicAdd(&slot.claimed, 1) : chunks;
    if (chunk < chunks) __threadfence(), expert = peek(slot.expert);
  }
  __syncthreads();
  if (chunk >= chunks) return false;
  for (int index = 0; index < num_segments; ++index) {
    const Segment segment = segments[expert / experts * num_segments + index];
    const byte* source = segment.source + u64(expert % experts) * segment.bytes;
    const int first = chunk * kChunkBytes - segment.offset + 16 * threadIdx.x;
    uint4 values[kChunkBytes / kCopyThreads / 16];
    int place = first;
#pragma unroll
    for (uint4& value : values) {
      if (unsigned(place) < segment.bytes) value = __ldcg(reinterpret_cast<const uint4*>(source + place));
      place += 16 * kCopyThreads;
    }
    place = first;
#pragma unroll
    for (const uint4& value : values) {
      if (unsigned(place) < segment.bytes) store(target + segment.offset + place, value);
      place += 16 * kCopyThreads;
    }
  }
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) atomicAdd(&slot.copied, 1);
  return true;
}

// Every thread sees the same value of a word that another kernel may be writing.
__device__ inline int agree_on(const int& word) {
  __shared__ int seen;
  __syncthreads();
  if (threadIdx.x == 0) seen = peek(word);
  __syncthreads();
  return seen;
}

// Ends once the urgent slots are whole. It waits only for chunks that a running block has claimed.
extern "C" __global__ void __launch_bounds__(kCopyThreads)
    copy_urgent(const Queue* queue, Slot* slots, int chunks, const Segment* segments, int num_segments,
                int experts, byte* pool, u64 slot_bytes) {
  await_previous_kernel();
  const int length = queue->urgent, turn = queue->turn;
  for (int i = 0; i < length; ++i) {
    const int slot = queue->slots[i];
    while (copy_chunk(slots[slot], chunks, queue, turn, segments, num_segments, experts,
                      pool + slot * slot_bytes))
      continue;
  }
  for (int i = threadIdx.x; blockIdx.x == 0 && i < length; i += kCopyThreads)
    while (peek(slots[queue->slots[i]].copied) < chunks) continue;
}

// Works through the queue beside the layers, until the next lookup. It joins in the urgent copies, so that
// the link does not idle after them. A queue that changes under it does no harm: any slot may be asked for a
// chunk.
extern "C" __global__ void __launch_bounds__(kCopyThreads)
    copy_in_background(const Queue* queue, Slot* slots, int chunks, const Segment* segments, int num_segments,
                       int experts, byte* pool, u64 slot_bytes, int turn) {
  const int length = agree_on(queue->length);
  for (int i = 0; i < length && agree_on(queue->turn) == turn; ++i) {
    const int slot = agree_on(queue->slots[i]);
    while (copy_chunk(slots[slot], chunks, queue, turn, segments, num_segments, experts,
                      pool + slot * slot_bytes))
      continue;
  }
}
