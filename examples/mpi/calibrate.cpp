// Calibrates on several MPI ranks, each with a part of every batch, and checks that all of them get
// the parameters and the bits that one process gets from the whole.
#include <mpi.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <fakequant/fakequant.hpp>
#include <numeric>
#include <random>
#include <vector>

namespace fq = fakequant;

namespace {

constexpr std::int64_t kRows = 203;    // tokens
constexpr std::int64_t kColumns = 37;  // channels
constexpr int kSteps = 8;

struct World {
  int rank = 0;
  int size = 1;
};

/// The buffers of all ranks, one after another.
std::vector<std::int64_t> all_gather(const World& world, const std::vector<std::int64_t>& own) {
  const auto length = static_cast<int>(own.size());
  std::vector<int> lengths(world.size);
  MPI_Allgather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, MPI_COMM_WORLD);
  std::vector<int> starts(world.size + 1);
  std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);
  std::vector<std::int64_t> all(starts.back());
  MPI_Allgatherv(own.data(), length, MPI_INT64_T, all.data(), lengths.data(), starts.data(),
                 MPI_INT64_T, MPI_COMM_WORLD);
  return all;
}

/// Long-tailed activations. Every rank makes the whole batch, to have something to check against.
fq::NdArray<float> batch(int step) {
  std::mt19937 engine(step);
  std::student_t_distribution<float> distribution(4);
  fq::NdArray<float> x({kRows, kColumns});
  for (float& value : x) value = distribution(engine);
  return x;
}

/// One rank's share of the rows (axis 0) or of the columns (axis 1).
struct Part {
  fq::Shape origin{0, 0};
  fq::Shape shape{kRows, kColumns};

  Part(const World& world, int axis) {
    origin[axis] = shape[axis] * world.rank / world.size;
    shape[axis] = shape[axis] * (world.rank + 1) / world.size - origin[axis];
  }

  fq::View<float> of(fq::NdArray<float>& whole) const {
    return fq::view(whole.data() + origin[0] * kColumns + origin[1], shape, {kColumns, 1});
  }
};

template <class Observer>
fq::QParams of_one_process(Observer observer) {
  for (int step = 0; step < kSteps; ++step) observer.observe(batch(step));
  return observer.qparams();
}

/// Calibration: each rank observes alone, and they merge once at the end.
template <class Observer>
bool merges_at_the_end(const World& world, const Observer& fresh) {
  Observer observer = fresh;
  for (int step = 0; step < kSteps; ++step) {
    fq::NdArray<float> x = batch(step);
    observer.observe(Part(world, 0).of(x));
  }
  fq::merge_all_steps(observer, all_gather(world, fq::to_buffer(observer)));
  return observer.qparams() == of_one_process(fresh);
}

/// Training: the ranks merge each step before they commit it.
template <class Observer>
bool merges_every_step(const World& world, const Observer& fresh) {
  Observer observer = fresh;
  for (int step = 0; step < kSteps; ++step) {
    fq::NdArray<float> x = batch(step);
    observer.accumulate(Part(world, 0).of(x));
    fq::merge_current_step(observer, all_gather(world, fq::to_buffer(observer)));
    observer.commit();
  }
  return observer.qparams() == of_one_process(fresh);
}

/// Each rank rounds its part stochastically, and together they have the bits of the whole.
bool shards_match_the_whole(const World& world, int axis) {
  fq::Scheme scheme = fq::affine(fq::quint4);
  scheme.rounding = fq::Rounding::stochastic;
  fq::NdArray<float> x = batch(0);
  const Part part(world, axis);
  fq::MinMaxObserver observer(scheme);
  observer.observe(part.of(x));
  fq::merge_all_steps(observer, all_gather(world, fq::to_buffer(observer)));

  fq::Options options;
  options.noise = fq::Noise{/*seed=*/7, /*stream=*/1, /*step=*/0};
  fq::MinMaxObserver alone(scheme);
  alone.observe(x);
  const fq::NdArray<float> whole = fq::fake_quant(x, alone.qparams(), options);

  options.shard = fq::Shard{part.origin, x.shape()};
  fq::NdArray<float> y(x.shape());
  fq::fake_quant(part.of(x), observer.qparams(), part.of(y), options);
  const auto bytes = static_cast<int>(y.size() * sizeof(float));
  MPI_Allreduce(MPI_IN_PLACE, y.data(), bytes, MPI_BYTE, MPI_BOR, MPI_COMM_WORLD);
  return std::memcmp(y.data(), whole.data(), bytes) == 0;
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  World world;
  MPI_Comm_rank(MPI_COMM_WORLD, &world.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &world.size);

  int failures = 0;
  const auto report = [&](const char* name, bool same_here) {
    int same = same_here ? 1 : 0;
    MPI_Allreduce(MPI_IN_PLACE, &same, 1, MPI_INT, MPI_LAND, MPI_COMM_WORLD);
    failures += 1 - same;
    if (world.rank != 0) return;
    std::printf("%d ranks, %-32s %s one process\n", world.size, name,
                same != 0 ? "the same as" : "DIFFERS from");
  };

  const fq::Scheme tensor = fq::affine(fq::quint8);
  const fq::Scheme channels = fq::symmetric(fq::qint4, fq::per_channel(1));
  report("min-max per channel:", merges_at_the_end(world, fq::MinMaxObserver(channels)));
  report("histogram by MSE:", merges_at_the_end(world, fq::HistogramObserver(tensor, fq::Mse())));
  report("percentile per channel:",
         merges_every_step(world, fq::HistogramObserver(channels, fq::Percentile(99))));
  report("moving average:", merges_every_step(world, fq::MovingAverageObserver(tensor)));
  report("sliding window:", merges_every_step(world, fq::SlidingWindowObserver(channels, 3)));
  report("stochastic, split by rows:", shards_match_the_whole(world, 0));
  report("stochastic, split by columns:", shards_match_the_whole(world, 1));

  MPI_Finalize();
  return failures == 0 ? 0 : 1;
}
