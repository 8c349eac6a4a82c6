// Carries a struct from an autograd Function's forward pass to its backward pass. Compiled autograd
// and saved-tensor hooks see only tensors and numbers, so the struct is flattened to those.
#pragma once

#include <ATen/core/Tensor.h>

#include <type_traits>
#include <utility>
#include <vector>

namespace hotops::ops {

// A struct takes part through a method `fields(archive)` that calls `archive(its, members)`.
class Archive {
 public:
  // For writing.
  Archive() = default;
  // For reading what another has written.
  Archive(std::vector<at::Tensor> written_tensors, std::vector<double> written_numbers)
      : tensors(std::move(written_tensors)), numbers(std::move(written_numbers)), reads_(true) {}

  template <class... Fields>
  void operator()(Fields&... fields) {
    (transfer(fields), ...);
  }

  std::vector<at::Tensor> tensors;  // the defined ones
  std::vector<double> numbers;

 private:
  void transfer(at::Tensor& tensor) {
    bool defined = tensor.defined();
    transfer(defined);
    if (defined && reads_) tensor = std::move(tensors[next_tensor_++]);
    if (defined && !reads_) tensors.push_back(tensor);
  }

  template <class Item>
  void transfer(std::vector<Item>& items) {
    size_t count = items.size();
    transfer(count);
    items.resize(count);
    for (Item& item : items) transfer(item);
  }

  template <class Field>
  void transfer(Field& field) {
    if constexpr (std::is_class_v<Field>) {
      field.fields(*this);
    } else if constexpr (std::is_enum_v<Field>) {
      auto number = static_cast<int>(field);
      transfer(number);
      field = static_cast<Field>(number);
    } else if (reads_) {
      field = static_cast<Field>(numbers[next_number_++]);
    } else {
      numbers.push_back(static_cast<double>(field));
    }
  }

  bool reads_ = false;
  size_t next_tensor_ = 0;
  size_t next_number_ = 0;
};

}  // namespace hotops::ops
