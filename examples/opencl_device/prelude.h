// What comes before every kernel's source: tensors whose type is known only at run time.
#pragma once

namespace opencl {

inline constexpr const char* kPrelude = R"(
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#pragma OPENCL FP_CONTRACT OFF

#define TENSOR(x) global char* x##_buffer, long x##_offset, long x##_type
#define AT(x) x##_buffer + x##_offset, x##_type
#define AS(T, data) ((global T*)(data))

enum { INT = 0, UINT = 256, FLOAT = 2 * 256, COMPLEX = 5 * 256 };

bool is_whole(long type) { return type / 256 * 256 != FLOAT && type / 256 * 256 != COMPLEX; }

long get_whole(global char* data, long type, long place) {
  switch (type) {
    case INT + 8: return data[place];
    case UINT + 8: return AS(uchar, data)[place];
    case INT + 16: return AS(short, data)[place];
    case UINT + 16: return AS(ushort, data)[place];
    case INT + 32: return AS(int, data)[place];
    case UINT + 32: return AS(uint, data)[place];
    case INT + 64: case UINT + 64: return AS(long, data)[place];
    default: return data[place] != 0;
  }
}

double get_real(global char* data, long type, long place) {
  if (type == FLOAT + 32) return AS(float, data)[place];
  if (type == FLOAT + 64) return AS(double, data)[place];
  if (type == UINT + 64) return AS(ulong, data)[place];
  return get_whole(data, type, place);
}

double2 get_complex(global char* data, long type, long place) {
  if (type == COMPLEX + 64) return convert_double2(vload2(place, AS(float, data)));
  if (type == COMPLEX + 128) return vload2(place, AS(double, data));
  return (double2)(get_real(data, type, place), 0);
}

void set_whole(global char* data, long type, long place, long value) {
  if (type % 256 == 32) AS(int, data)[place] = value; else AS(long, data)[place] = value;
}

void set_real(global char* data, long type, long place, double value) {
  if (type == FLOAT + 32) AS(float, data)[place] = value; else AS(double, data)[place] = value;
}

void set_complex(global char* data, long type, long place, double2 value) {
  if (type == COMPLEX + 64) vstore2(convert_float2(value), place, AS(float, data));
  else if (type == COMPLEX + 128) vstore2(value, place, AS(double, data));
  else set_real(data, type, place, value.x);
}

double2 times(double2 a, double2 b) {
  return (double2)(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x);
}

typedef struct { long rank, shape[16], strides[16]; } Layout;

/// Where element number `flat` of a row-major walk lies.
long offset_in(const Layout* layout, long flat) {
  long offset = 0;
  for (long axis = layout->rank - 1; axis >= 0; --axis) {
    offset += flat % layout->shape[axis] * layout->strides[axis];
    flat /= layout->shape[axis];
  }
  return offset;
}
)";

}  // namespace opencl
