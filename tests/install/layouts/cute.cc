// Prints where CuTe has each item of each lane's fragments, in a tile of 16 x 16.
#include <cstdio>
#include <cute/atom/mma_atom.hpp>

namespace {

// CuTe's layouts give a column-major place, among so many rows.
template <class Layout>
void show(const char* name, int lane, int item, int rows, int first_row = 0, int first_column = 0) {
  const int place = Layout{}(lane, item % cute::size<1>(Layout{}));
  std::printf("%s %d %d: %d %d\n", name, lane, item, first_row + place % rows,
              first_column + place / rows);
}

}  // namespace

int main() {
  using Traits = cute::MMA_Traits<cute::SM80_16x8x16_F32F16F16F32_TN>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int item = 0; item < 8; ++item) {
      // A tile takes two instructions, of 8 columns each.
      const int half = item / 4 * 8;
      show<Traits::ALayout>("left", lane, item, 16);
      show<Traits::BLayout>("right", lane, item, 8, half);
      show<Traits::BLayout>("transposed", lane, item, 8, half);
      show<Traits::CLayout>("sums", lane, item, 16, 0, half);
      show<cute::GMMA::CLayout_64xN<16>>("warpgroup-sums", lane, item, 64);
      show<cute::GMMA::ALayout_64x16>("warpgroup-left", lane, item, 64);
    }
  }
}
