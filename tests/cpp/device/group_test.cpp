#include "device/group.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <future>
#include <string>

#include "core/codec.h"
#include "device/tensor.h"
#include "octavo/error.h"

namespace octavo::device {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

struct Link {
  std::string kind;
  int size;
};

/// One rank's tensor. Its values are small whole numbers, whose sums are exact in every type.
class Term {
 public:
  static constexpr int elements = 8 * 1001;

  Term(Device device, DType dtype)
      : driver_(open(device)),
        stream_(driver_->make_stream()),
        tensor_(*driver_, dtype, {elements}) {}

  static std::vector<float> values(int factor, int offset) {
    std::vector<float> result(elements);
    for (int i = 0; i < elements; ++i) result[i] = static_cast<float>(i % 7 * factor + offset);
    return result;
  }

  void write(const std::vector<float>& values) {
    std::vector<std::byte> bytes(tensor_.bytes());
    convert(values.data(), DType::f32, bytes.data(), tensor_.dtype, elements);
    driver_->copy(tensor_.data, bytes.data(), bytes.size(), *stream_);
    driver_->synchronize(*stream_);
  }

  std::vector<float> read() const {
    std::vector<std::byte> bytes(tensor_.bytes());
    driver_->synchronize(*stream_);
    driver_->copy(bytes.data(), tensor_.data, bytes.size(), *stream_);
    driver_->synchronize(*stream_);
    std::vector<float> values(elements);
    convert(bytes.data(), tensor_.dtype, values.data(), DType::f32, elements);
    return values;
  }

  void sum(Communicator& communicator) const { communicator.all_reduce(tensor_, *stream_); }
  Graph capture(const std::function<void()>& work) const {
    return driver_->capture(*stream_, work);
  }
  void replay(const Graph& graph) const { graph(*stream_); }

 private:
  std::shared_ptr<const Driver> driver_;
  std::shared_ptr<const Stream> stream_;
  Tensor tensor_;
};

class Groups : public testing::TestWithParam<Link> {
 protected:
  void SetUp() override {
    const int gpus = kind == "cpu" ? 0 : uses_nccl ? size : 1;
    if (cuda_device_count() < gpus) GTEST_SKIP() << "it needs " << gpus << " GPUs";
    // One machine needs no network, nor a cloud's plug-in for it.
    setenv("NCCL_NET_PLUGIN", "none", 1);
    setenv("NCCL_TUNER_PLUGIN", "none", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
    group = kind == "cpu" ? make_cpu_group(size)
            : uses_nccl   ? make_nccl_group(size, kind == "ordered_nccl")
                          : make_one_gpu_group(0, size);
  }

  void on_each_rank(DType gpu_dtype, const std::function<void(Communicator&, Term&)>& work) {
    std::vector<Term> terms;
    terms.reserve(size);
    for (int rank = 0; rank < size; ++rank) {
      terms.emplace_back(kind == "cpu" ? Device::cpu() : Device::cuda(uses_nccl ? rank : 0),
                         kind == "cpu" ? DType::f32 : gpu_dtype);
    }
    std::vector<std::future<void>> threads(size);
    for (int rank = 0; rank < size; ++rank) {
      threads[rank] =
          std::async(std::launch::async, [&, rank] { work(group->member(rank), terms[rank]); });
    }
    for (auto& thread : threads) thread.get();
  }

  void fail() { group->fail(std::make_exception_ptr(DeviceError("the cause"))); }

  const std::string kind = GetParam().kind;
  const bool uses_nccl = kind.ends_with("nccl");
  const int size = GetParam().size;
  const int sum_of_ranks = size * (size - 1) / 2;
  std::unique_ptr<Group> group;
};

TEST_P(Groups, EveryRankGetsTheSum) {
  for (const DType dtype : {DType::bf16, DType::f16}) {
    on_each_rank(dtype, [&](Communicator& communicator, Term& term) {
      for (int round = 0; round < 20; ++round) {
        term.write(Term::values(communicator.rank(), round));
        term.sum(communicator);
        EXPECT_EQ(term.read(), Term::values(sum_of_ranks, size * round));
      }
    });
  }
}

TEST_P(Groups, ACapturedGraphSumsWhatIsThereAtEachReplay) {
  on_each_rank(DType::f16, [&](Communicator& communicator, Term& term) {
    const Graph twice = term.capture([&] {
      term.sum(communicator);
      term.sum(communicator);
    });
    for (int round = 0; round < 20; ++round) {
      term.write(Term::values(communicator.rank(), round));
      communicator.meet();
      term.replay(twice);
      communicator.meet();
      EXPECT_EQ(term.read(), Term::values(size * sum_of_ranks, size * size * round));
    }
  });
}

TEST_P(Groups, AllLearnTheLeastValue) {
  on_each_rank(DType::f16, [&](Communicator& communicator, Term& /*term*/) {
    for (int round = 0; round < 200; ++round) {
      EXPECT_EQ(communicator.least(round + (communicator.rank() + round) % size), round);
    }
  });
}

TEST_P(Groups, AFailureReleasesTheThreadsThatWait) {
  on_each_rank(DType::f16, [&](Communicator& communicator, Term& term) {
    if (communicator.rank() == size - 1) fail();
    EXPECT_THAT([&] { term.sum(communicator); },
                ThrowsMessage<DeviceError>(HasSubstr("the cause")));
  });
}

TEST_P(Groups, AFailureReleasesTheDevicesThatWait) {
  if (kind == "cpu") GTEST_SKIP() << "only its threads wait";
  on_each_rank(DType::f16, [&](Communicator& communicator, Term& term) {
    const Graph graph = term.capture([&] { term.sum(communicator); });
    communicator.meet();
    const bool is_absent = communicator.rank() == size - 1;
    if (!is_absent) term.replay(graph);
    communicator.meet();
    if (is_absent) fail();
    term.read();
  });
  EXPECT_THROW(group->throw_if_failed(), DeviceError);
}

INSTANTIATE_TEST_SUITE_P(Links, Groups,
                         testing::Values(Link{"cpu", 1}, Link{"cpu", 2}, Link{"cpu", 5},
                                         Link{"one_gpu", 2}, Link{"one_gpu", 4}, Link{"nccl", 1},
                                         Link{"nccl", 2}, Link{"ordered_nccl", 1},
                                         Link{"ordered_nccl", 3}),
                         [](const auto& test) {
                           return test.param.kind + '_' + std::to_string(test.param.size);
                         });

}  // namespace
}  // namespace octavo::device
