#pragma once

// What `delta_rule` should compute, in plain loops over doubles.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "ops/fixture.h"

namespace octavo::ops::testing::delta {

constexpr float epsilon = 1e-6F;

/// Head 0 keeps half of its state for some 7,000 tokens, and each later one forgets 8 times faster.
struct Layer {
  explicit Layer(const DeltaShape& sizes) : shape(sizes) {
    for (int head = 0; head < shape.value_heads; ++head) {
      log_rates.push_back(std::log(1e-4F * std::pow(8.0F, static_cast<float>(head % 6))));
    }
  }

  int qkvz_width() const { return shape.channels() + shape.value_width(); }

  DeltaShape shape;
  std::vector<float> convolution =
      random_values(shape.taps * shape.channels(), DType::f32, 1, 0.5F);
  std::vector<float> step_bias = random_values(shape.value_heads, DType::f32, 2, 0.5F);
  std::vector<float> gains = random_values(shape.value_dim, DType::f32, 3);
  std::vector<float> log_rates = {};
};

/// A request's inputs. Its writes are weak, so that they do not wipe out what slow decay keeps.
struct Text {
  Text(const Layer& layer, int tokens, DType dtype, std::uint64_t seed)
      : length(tokens),
        qkvz(random_values(std::int64_t{tokens} * layer.qkvz_width(), dtype, 2 * seed + 10)),
        ba(random_values(2 * tokens * layer.shape.value_heads, dtype, 2 * seed + 11)) {
    for (int i = 0; i < std::ssize(ba); ++i) {
      if (i / layer.shape.value_heads % 2 == 0) ba[i] -= 4;
    }
    ba = rounded_to(dtype, ba);
  }

  int length;
  std::vector<float> qkvz;
  std::vector<float> ba;
};

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

inline double sum_of_squares(std::span<const double> values) {
  double sum = 0;
  for (const double value : values) sum += value * value;
  return sum;
}

/// A whole text, from an empty state.
class Model {
 public:
  Model(const Layer& layer, const Text& text)
      : block(layer.shape.tail_end()),
        block_terms(block.size()),
        layer_(layer),
        shape_(layer.shape),
        text_(text) {
    for (int token = 0; token < text.length; ++token) {
      const std::vector<double> qkv = convolve(token);
      for (int head = 0; head < shape_.value_heads; ++head) advance(token, head, qkv);
    }
    for (std::int64_t i = 0; i < shape_.tail_end() - shape_.state_floats(); ++i) {
      const auto token = text.length - (shape_.taps - 1) + i / shape_.channels();
      block[shape_.state_floats() + i] = input(token, i % shape_.channels());
    }
  }

  std::vector<double> out;    ///< [tokens, value_width]
  std::vector<double> block;  ///< at the end
  // For each number of those two, how large the terms are that it sums, even where they cancel.
  // Rounding an operand moves it in proportion to that.
  std::vector<double> out_terms;
  std::vector<double> block_terms;

 private:
  double input(std::int64_t token, std::int64_t column) const {
    return token < 0 ? 0 : text_.qkvz[token * layer_.qkvz_width() + column];
  }

  std::vector<double> convolve(int token) const {
    std::vector<double> qkv(shape_.channels());
    for (int channel = 0; channel < shape_.channels(); ++channel) {
      double sum = 0;
      for (int age = 0; age < shape_.taps; ++age) {
        sum += input(token - age, channel) *
               layer_.convolution[(shape_.taps - 1 - age) * shape_.channels() + channel];
      }
      qkv[channel] = sum * sigmoid(sum);
    }
    for (int first = 0; first < 2 * shape_.key_width(); first += shape_.key_dim) {
      const std::span head = std::span(qkv).subspan(first, shape_.key_dim);
      const double squares = sum_of_squares(head) + 1e-6;
      for (double& x : head)
        x /= std::sqrt(squares * (first < shape_.key_width() ? shape_.key_dim : 1));
    }
    return qkv;
  }

  void advance(int token, int head, const std::vector<double>& qkv) {
    const int width = shape_.value_dim;
    const double* q = &qkv[head * shape_.key_heads / shape_.value_heads * shape_.key_dim];
    const double* k = q + shape_.key_width();
    const double* v = &qkv[2 * shape_.key_width() + head * width];
    const float* ba = &text_.ba[2 * token * shape_.value_heads + head];
    const double step =
        std::log(1 + std::exp(double{ba[shape_.value_heads]} + layer_.step_bias[head]));
    const double decay = std::exp(-std::exp(double{layer_.log_rates[head]}) * step);
    std::vector<double> read(width);
    double most_squares = 0;  // of any column of the state
    for (int j = 0; j < width; ++j) {
      double* column = &block[head * shape_.key_dim * width + j];
      double held = 0;
      for (int i = 0; i < shape_.key_dim; ++i) held += k[i] * (column[i * width] *= decay);
      const double change = sigmoid(ba[0]) * (v[j] - held);
      double squares = 0;
      for (int i = 0; i < shape_.key_dim; ++i) {
        read[j] += q[i] * (column[i * width] += k[i] * change);
        squares += column[i * width] * column[i * width];
      }
      most_squares = std::max(most_squares, squares);
    }
    const double entry = std::sqrt(most_squares / shape_.key_dim);
    if (token == text_.length - 1) {
      const int size = shape_.key_dim * width;
      for (int i = head * size; i < (head + 1) * size; ++i)
        block_terms[i] = entry + std::abs(block[i]);
    }
    const double root = std::sqrt(sum_of_squares(read) / width + epsilon);
    for (int j = 0; j < width; ++j) {
      const double z = input(token, shape_.channels() + head * width + j);
      const double factor = layer_.gains[j] * z * sigmoid(z) / root;
      out.push_back(read[j] * factor);
      out_terms.push_back((entry / std::sqrt(shape_.key_dim) + std::abs(read[j])) *
                          std::abs(factor));
    }
  }

  const Layer& layer_;
  DeltaShape shape_;
  const Text& text_;
};

}  // namespace octavo::ops::testing::delta
