// Trains a network of two layers on a GPU, with 4-bit weights and activations. cuBLAS multiplies,
// and no step waits for the device. The task is to tell the magnitudes of some of the inputs.
#include <cublas_v2.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <fakequant/cuda.cuh>
#include <fakequant/scheme/parse.hpp>
#include <memory>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

namespace fq = fakequant;

namespace {

constexpr int kBatch = 256;
constexpr int kInputs = 32;
constexpr int kHidden = 64;
constexpr int kOutputs = 4;
constexpr int kSteps = 300;
constexpr float kRate = 0.1F / kBatch;

/// cuBLAS and CUDA both return 0 for success.
void check(int status) {
  if (status != 0) throw std::runtime_error("CUDA or cuBLAS gave error " + std::to_string(status));
}

std::shared_ptr<void> allocate(std::size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes));
  return {memory, cudaFree};
}

/// Row-major, on the device.
struct Matrix {
  int rows;
  int columns;
  std::shared_ptr<void> memory = allocate(sizeof(float) * size());

  int size() const { return rows * columns; }
  float* data() const { return static_cast<float*>(memory.get()); }
  fq::View<float> view() const { return fq::view(data(), {rows, columns}); }

  void assign(const std::vector<float>& values) const {
    check(cudaMemcpy(data(), values.data(), sizeof(float) * size(), cudaMemcpyHostToDevice));
  }
};

std::vector<float> normals(std::mt19937& engine, int count, float deviation) {
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(engine);
  return values;
}

class Blas {
 public:
  Blas() { check(cublasCreate(&handle_)); }
  Blas(const Blas&) = delete;
  Blas& operator=(const Blas&) = delete;
  ~Blas() { cublasDestroy(handle_); }

  /// c = a b, where either may be transposed first. To cuBLAS, every matrix looks transposed.
  void multiply(const Matrix& a, bool turns_a, const Matrix& b, bool turns_b,
                const Matrix& c) const {
    const float one = 1;
    const float zero = 0;
    check(cublasSgemm(handle_, turns_b ? CUBLAS_OP_T : CUBLAS_OP_N,
                      turns_a ? CUBLAS_OP_T : CUBLAS_OP_N, c.columns, c.rows,
                      turns_a ? a.rows : a.columns, &one, b.data(), b.columns, a.data(), a.columns,
                      &zero, c.data(), c.columns));
  }

  void add(float factor, const Matrix& term, const Matrix& sum) const {
    check(cublasSaxpy(handle_, sum.size(), &factor, term.data(), 1, sum.data(), 1));
  }

  /// This one waits.
  float mean_square(const Matrix& a) const {
    float sum = 0;
    check(cublasSdot(handle_, a.size(), a.data(), 1, a.data(), 1, &sum));
    return sum / static_cast<float>(a.size());
  }

 private:
  cublasHandle_t handle_ = nullptr;
};

/// y = x quantized(weight)^T.
struct Linear {
  Matrix weight;
  Matrix quantized{weight.rows, weight.columns};
  Matrix gradient{weight.rows, weight.columns};
  Matrix y{kBatch, weight.rows};
  fq::Scheme scheme = fq::parse_scheme("int4 group:32");

  void forward(const Blas& blas, const fq::cuda::Stream& stream, const Matrix& x) const {
    fq::cuda::dynamic_fake_quant(stream, weight.view(), scheme, quantized.view());
    blas.multiply(x, false, quantized, true, y);
  }

  void learn(const Blas& blas, const fq::cuda::Stream& stream, const Matrix& x,
             const Matrix& dy) const {
    blas.multiply(dy, true, x, false, gradient);
    fq::cuda::dynamic_fake_quant_backward(stream, gradient.view(), weight.view(), scheme,
                                          gradient.view());
    blas.add(-kRate, gradient, weight);
  }
};

void train() {
  const Blas blas;
  const auto workspace = allocate(fq::cuda::workspace_bytes);
  const fq::cuda::Stream stream(cudaStream_t{}, workspace.get(), fq::cuda::workspace_bytes);

  std::mt19937 engine(1);
  const std::vector<float> inputs = normals(engine, kBatch * kInputs, 1);
  std::vector<float> wanted(std::size_t{kBatch} * kOutputs);
  for (std::size_t i = 0; i < wanted.size(); ++i)
    wanted[i] = std::abs(inputs[i / kOutputs * kInputs + i % kOutputs]);
  const Matrix x{kBatch, kInputs};
  const Matrix target{kBatch, kOutputs};
  x.assign(inputs);
  target.assign(wanted);

  const Linear first{{kHidden, kInputs}};
  const Linear second{{kOutputs, kHidden}};
  for (const Linear* layer : {&first, &second})
    layer->weight.assign(normals(engine, layer->weight.size(), 0.1F));

  // PACT clips from zero to a bound that it learns, so it is the activation function too.
  const Matrix bound{1, 1};
  const Matrix bound_gradient{1, 1};
  const Matrix hidden{kBatch, kHidden};
  const Matrix hidden_gradient{kBatch, kHidden};
  bound.assign({2});
  const fq::PactParams pact{fq::affine(fq::quint4), {}, bound.view()};

  for (int step = 0; step <= kSteps; ++step) {
    first.forward(blas, stream, x);
    fq::cuda::pact(stream, first.y.view(), pact, hidden.view());
    second.forward(blas, stream, hidden);
    const Matrix& error = second.y;
    blas.add(-1, target, error);
    if (step % 50 == 0)
      std::printf("step %3d: training loss %.4f\n", step, blas.mean_square(error));

    blas.multiply(error, false, second.quantized, false, hidden_gradient);
    second.learn(blas, stream, hidden, error);
    fq::cuda::pact_backward(stream, hidden_gradient.view(), first.y.view(), pact,
                            {hidden_gradient.view(), {}, bound_gradient.view()});
    first.learn(blas, stream, x, hidden_gradient);
    blas.add(-kRate, bound_gradient, bound);
  }
}

}  // namespace

int main() try { train(); } catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
