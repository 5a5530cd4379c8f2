#pragma once

struct __half {
  _Float16 value;

  __half() = default;
  explicit __half(float single) : value(_Float16(single)) {}
  explicit operator float() const { return float(value); }
};
