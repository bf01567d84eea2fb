#include "experiment.hpp"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <fakequant/fakequant.hpp>
#include <functional>
#include <future>

#include "export.hpp"
#include "integer_model.hpp"
#include "training.hpp"

namespace fashion {
namespace {

constexpr float float_learning_rate = 2e-3F;
constexpr float qat_learning_rate = 1e-3F;

/// Test accuracies at one width.
struct Row {
  double calibrated = 0;
  double ste = 0;
  double lsq = 0;
  double dsq = 0;
  double integer = 0;
};

class Experiment {
 public:
  explicit Experiment(const Settings& settings)
      : settings_(settings),
        training_(load_dataset(settings.data_folder, "train")),
        test_(load_dataset(settings.data_folder, "t10k")) {
    if (exports()) std::filesystem::create_directories(settings.export_folder);
    std::printf("%zu training and %zu test images; fakequant runs on %s\n", training_.labels.size(),
                test_.labels.size(), fq::to_string(fq::instruction_set()).c_str());
  }

  /// Returns the accuracy, and keeps the weights for the quantized networks to start from.
  double run_float() {
    std::mt19937 random(settings_.seed);
    Network network(random_weights(random));
    train(network, training_, {settings_.float_epochs, float_learning_rate, settings_.seed},
          "float");
    float_weights_ = network.weights();
    return accuracy(network);
  }

  void run_ste(int bits, Row& row) const {
    Network network = calibrated(Method::ste, bits);
    row.calibrated = accuracy(network);
    row.ste = fine_tune(network, bits, "STE");
  }

  void run_lsq(int bits, Row& row) const {
    Network network = calibrated(Method::lsq, bits);
    row.lsq = fine_tune(network, bits, "LSQ");
    const IntegerModel model = to_integers(network);
    row.integer = accuracy(model);
    if (!exports()) return;
    const std::filesystem::path folder = settings_.export_folder;
    const std::string ending = std::to_string(bits) + ".safetensors";
    export_model(model, folder / ("model_" + ending));
    export_expected(network, test_, folder / ("expected_" + ending));
  }

  void run_dsq(int bits, Row& row) const {
    Network network = calibrated(Method::dsq, bits);
    row.dsq = fine_tune(network, bits, "DSQ");
  }

 private:
  bool exports() const { return !settings_.export_folder.empty(); }

  Network calibrated(Method method, int bits) const {
    Network network(float_weights_, method, bits);
    calibrate(network, training_);
    return network;
  }

  double fine_tune(Network& network, int bits, const std::string& method) const {
    train(network, training_, {settings_.qat_epochs, qat_learning_rate, settings_.seed + 1},
          std::to_string(bits) + "-bit " + method);
    return accuracy(network);
  }

  template <class Model>
  double accuracy(Model& model) const {
    return agreement(predict(model, test_), test_.labels);
  }

  Settings settings_;
  Dataset training_;
  Dataset test_;
  Weights float_weights_;
};

void run_on_threads(const std::vector<std::function<void()>>& jobs, int threads) {
  std::atomic<std::size_t> next = 0;
  std::vector<std::future<void>> workers(std::min<std::size_t>(threads, jobs.size()));
  for (std::future<void>& worker : workers) {
    worker = std::async(std::launch::async, [&] {
      for (std::size_t job = next++; job < jobs.size(); job = next++) jobs[job]();
    });
  }
  for (std::future<void>& worker : workers) worker.get();
}

}  // namespace

void run_experiment(const Settings& settings) {
  Experiment experiment(settings);
  const double float_accuracy = experiment.run_float();

  // The runs share nothing that changes, so the results do not depend on the threads.
  std::vector<Row> rows(settings.bits.size());
  std::vector<std::function<void()>> jobs;
  for (const auto run : {&Experiment::run_lsq, &Experiment::run_dsq, &Experiment::run_ste}) {
    for (std::size_t i = 0; i < rows.size(); ++i) {
      jobs.emplace_back([&, run, i] { (experiment.*run)(settings.bits[i], rows[i]); });
    }
  }
  run_on_threads(jobs, settings.threads);

  std::printf("\nTest accuracy in percent\nfloat  %.2f\n\n", float_accuracy);
  std::printf("bits  calibration    STE    LSQ    DSQ  LSQ on integer codes\n");
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const Row& row = rows[i];
    std::printf("%4d %12.2f %6.2f %6.2f %6.2f %21.2f\n", settings.bits[i], row.calibrated, row.ste,
                row.lsq, row.dsq, row.integer);
  }
}

}  // namespace fashion
