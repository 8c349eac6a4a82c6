#include "core/data/records.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <cstdint>
#include <cstring>
#include <string_view>
#include <tuple>

namespace hotops::ops {
namespace {

data::Records records_in(std::string_view text, std::string_view syntax,
                         std::string_view delimiter) {
  if (syntax == "lines") return data::find_lines(text);
  if (syntax == "paragraphs") return data::find_paragraphs(text);
  if (syntax == "json values") return data::find_json_values(text);
  if (syntax == "json elements") return data::find_json_elements(text);
  TORCH_CHECK_VALUE(syntax == "csv" || syntax == "unquoted csv",
                    "_find_records: expected a known syntax, but got ", syntax);
  TORCH_CHECK_VALUE(delimiter.size() == 1, "_find_records: expected a delimiter of one byte");
  return data::find_csv_rows(text, delimiter[0], syntax == "csv");
}

// Returns the fields of data::Records, with a row for each record.
std::tuple<at::Tensor, int64_t, int64_t, bool> find_records(const at::Tensor& text,
                                                            std::string_view syntax,
                                                            std::string_view delimiter) {
  TORCH_CHECK_VALUE(text.is_cpu() && text.scalar_type() == at::kByte && text.is_contiguous(),
                    "_find_records: expected text to be a contiguous uint8 tensor on the CPU");
  const std::string_view bytes(static_cast<const char*>(text.const_data_ptr()), text.numel());
  const auto [records, size, lines, has_cr] = records_in(bytes, syntax, delimiter);
  const at::Tensor table =
      at::empty({std::ssize(records), sizeof(data::Record) / sizeof(int64_t)}, at::kLong);
  if (!records.empty()) std::memcpy(table.mutable_data_ptr(), records.data(), table.nbytes());
  return {table, size, lines, has_cr};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hotops, library) {
  library.def("_find_records(Tensor text, str syntax, str delimiter) -> (Tensor, int, int, bool)");
  library.impl("_find_records", c10::DispatchKey::CompositeExplicitAutograd, &find_records);
}

}  // namespace hotops::ops
