// Every kernel, as one module. Each takes one struct, whose fields the Rust side lists in the same order.

#include "attention.cu"
#include "experts.cu"
#include "low_rank.cu"
#include "matmul.cu"
#include "norm.cu"
#include "pointwise.cu"
#include "recurrent.cu"
#include "rotary.cu"
#include "sampler.cu"
#include "widen.cu"
