// One fused step of Paddle's cell, in place. A thread owns a cell, and reads all that it needs before it writes.
// Constants: DTYPE, and the activations GATE, CANDIDATE and STATE. c' is the old cell state, 0 if absent.
//
//   a = candidate(za)           dzo = dh * s * gate'(o)
//   i = gate(zi + c' * pi)      dc += dh * o * state'(s) + dzo * po
//   f = gate(zf + c' * pf)      dza = dc * i * candidate'(a)
//   c = a * i + c' * f          dzi = dc * a * gate'(i)
//   o = gate(zo + c * po)       dzf = dc * c' * gate'(f)
//   s = state(c), h = o * s     dc' = dc * f + dzi * pi + dzf * pf
#define TENSOR_CORE_GRADE false
#include "rnn/cells/activation.cuh"

constexpr int THREADS = 256, SUM_WARPS = 32;

struct Job {
  i64 rows, units;
  Score *gate_value, *state_value, *state_active_value, *output_value, *prev_state_value;
  i64 gate_value_stride, state_value_stride, state_active_value_stride, output_value_stride, prev_state_value_stride;
  Score *gate_grad, *state_grad, *output_grad, *prev_state_grad;
  i64 gate_grad_stride, state_grad_stride, output_grad_stride, prev_state_grad_stride;
  Score *check_ig, *check_fg, *check_og, *check_ig_grad, *check_fg_grad, *check_og_grad;
};

#define AT(buffer, block) job.buffer[row * job.buffer##_stride + (block) * job.units + unit]

KERNEL(THREADS) forward(const GRID_CONSTANT Job job) {
  i64 thread = (i64)blockIdx.x * THREADS + threadIdx.x, row = thread / job.units, unit = thread - row * job.units;
  if (row >= job.rows) return;
  Real old = job.prev_state_value == nullptr ? 0 : widen(AT(prev_state_value, 0));
  Real a = activate<CANDIDATE>(widen(AT(gate_value, 0)));
  Real i = activate<GATE>(fma(old, widen(job.check_ig[unit]), widen(AT(gate_value, 1))));
  Real f = activate<GATE>(fma(old, widen(job.check_fg[unit]), widen(AT(gate_value, 2))));
  Real c = fma(a, i, old * f), s = activate<STATE>(c);
  Real o = activate<GATE>(fma(c, widen(job.check_og[unit]), widen(AT(gate_value, 3))));
  AT(gate_value, 0) = narrow(a), AT(gate_value, 1) = narrow(i);
  AT(gate_value, 2) = narrow(f), AT(gate_value, 3) = narrow(o);
  AT(state_value, 0) = narrow(c), AT(state_active_value, 0) = narrow(s), AT(output_value, 0) = narrow(o * s);
}

KERNEL(THREADS) backward(const GRID_CONSTANT Job job) {
  i64 thread = (i64)blockIdx.x * THREADS + threadIdx.x, row = thread / job.units, unit = thread - row * job.units;
  if (row >= job.rows) return;
  Real old = job.prev_state_value == nullptr ? 0 : widen(AT(prev_state_value, 0));
  Real a = widen(AT(gate_value, 0)), i = widen(AT(gate_value, 1));
  Real f = widen(AT(gate_value, 2)), o = widen(AT(gate_value, 3));
  Real s = widen(AT(state_active_value, 0)), dh = widen(AT(output_grad, 0)), dzo = dh * s * slope<GATE>(o);
  Real dc = fma(dzo, widen(job.check_og[unit]), fma(dh * o, slope<STATE>(s), widen(AT(state_grad, 0))));
  Real dzi = dc * a * slope<GATE>(i), dzf = dc * old * slope<GATE>(f);
  Real d_old = fma(dzi, widen(job.check_ig[unit]), fma(dzf, widen(job.check_fg[unit]), dc * f));
  AT(gate_grad, 0) = narrow(dc * i * slope<CANDIDATE>(a)), AT(gate_grad, 1) = narrow(dzi);
  AT(gate_grad, 2) = narrow(dzf), AT(gate_grad, 3) = narrow(dzo);
  AT(state_grad, 0) = narrow(dc);
  if (job.prev_state_grad != nullptr) AT(prev_state_grad, 0) = narrow(d_old);
}

// dpi += dzi * c', dpf += dzf * c' and dpo += dzo * c, over the rows in a fixed order. A block owns 32 units of one
// gate, and each of its warps every 32nd row. The one barrier comes between the warps' sums and their total.
KERNEL(32 * SUM_WARPS) add_to_peepholes(const GRID_CONSTANT Job job) {
  int gate = blockIdx.x % 3;
  i64 unit = blockIdx.x / 3 * 32 + threadIdx.x % 32;
  Score* total = gate == 0 ? job.check_ig_grad : gate == 1 ? job.check_fg_grad : job.check_og_grad;
  if (total == nullptr || (gate < 2 && job.prev_state_value == nullptr)) return;
  Real *parts = (Real*)shared_memory(), sum = 0;
  for (i64 row = threadIdx.x / 32; row < job.rows && unit < job.units; row += SUM_WARPS)
    sum = fma(widen(AT(gate_grad, gate + 1)), widen(gate < 2 ? AT(prev_state_value, 0) : AT(state_value, 0)), sum);
  parts[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= 32 || unit >= job.units) return;
  for (int warp = 1; warp < SUM_WARPS; warp++) sum += parts[32 * warp + threadIdx.x];
  total[unit] = narrow(widen(total[unit]) + sum);
}
