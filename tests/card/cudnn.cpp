// A stand-in for cuDNN. It offers one engine for each convolution, so there is none to fall back on if the workspace
// does not fit. That workspace is what the usual engines are known to need:
//
// - Tensor-core kernels take channels last, in multiples of 8, and float32 kernels take channels first. Any other
//   operand is copied. Depthwise kernels exist for either layout.
// - A 3x3 filter in float32 is transformed to 4x4, for Winograd's algorithm.
// - A filter's gradient is summed from several parts, in float32.
// - A table has an offset for each position of the result.
#include <cudnn_graph.h>

#include <algorithm>
#include <vector>

#include "api.h"

namespace {
const long MOST_PARTS = 16, MOST_PART_BYTES = 32 << 20;

struct Tensor {
  std::vector<long> sides, strides;  // N, C, and the spatial axes
  int type = CUDNN_DATA_FLOAT;

  long positions() const {
    long product = 1;
    for (size_t axis = 2; axis < sides.size(); axis++) product *= sides[axis];
    return product;
  }
  bool is_half() const { return type == CUDNN_DATA_HALF || type == CUDNN_DATA_BFLOAT16; }
  long bytes(long multiple = 1) const {
    long channels = (sides[1] + multiple - 1) / multiple * multiple;
    return sides[0] * channels * positions() * (is_half() ? 2 : type == CUDNN_DATA_DOUBLE ? 8 : 4);
  }
  long bytes_to_copy() const {
    bool has_one_layout = sides[1] == 1 || positions() == 1, is_last = strides[1] == 1;
    if (is_half()) return sides[1] % 8 || !(is_last || has_one_layout) ? bytes(8) : 0;
    return is_last && !has_one_layout ? bytes() : 0;
  }
};

// One type serves for a tensor, an operation on three of them, and the graph, engine and plan that are made of that.
struct Descriptor {
  int type;
  Tensor tensor, x, w, y;
  long workspace = 0;
};

long workspace_of(const Descriptor& operation) {
  const Tensor &x = operation.x, &w = operation.w, &y = operation.y;
  if (w.sides[1] == 1 && x.sides[1] > 1) return 0;
  long size = x.bytes_to_copy() + w.bytes_to_copy() + y.bytes_to_copy() + 4 * y.positions();
  if (operation.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR) {
    long part = 4 * w.sides[0] * w.sides[1] * w.positions();
    return size + part * std::clamp(MOST_PART_BYTES / part, 1L, MOST_PARTS);
  }
  return size + (!w.is_half() && w.positions() == 9 ? w.bytes() * 16 / 9 : 0);
}
}  // namespace

API(cudnnCreate, long* handle) { *handle = 1; return 0; }
API(cudnnBackendCreateDescriptor, int type, Descriptor** made) { *made = new Descriptor{type}; return 0; }
API(cudnnBackendDestroyDescriptor, Descriptor* descriptor) { delete descriptor; return 0; }
API(cudnnBackendSetAttribute, Descriptor* own, int name, int type, long count, const void* values) {
  auto numbers = (const long*)values;
  if (name == CUDNN_ATTR_TENSOR_DIMENSIONS) own->tensor.sides.assign(numbers, numbers + count);
  if (name == CUDNN_ATTR_TENSOR_STRIDES) own->tensor.strides.assign(numbers, numbers + count);
  if (name == CUDNN_ATTR_TENSOR_DATA_TYPE) own->tensor.type = *(const int*)values;
  for (long index = 0; type == CUDNN_TYPE_BACKEND_DESCRIPTOR && index < count; index++) {
    const Descriptor* part = ((const Descriptor* const*)values)[index];
    if (!part) continue;
    own->workspace = std::max(own->workspace, part->workspace);
    switch (name) {
      case CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X:
      case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX:
      case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X: own->x = part->tensor; break;
      case CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W:
      case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W:
      case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW: own->w = part->tensor; break;
      case CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y:
      case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY:
      case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY: own->y = part->tensor; break;
    }
  }
  return 0;
}
API(cudnnBackendFinalize, Descriptor* own) {
  if (!own->w.sides.empty()) own->workspace = workspace_of(*own);
  return 0;
}
API(cudnnBackendGetAttribute, Descriptor* own, int name, int type, long room, long* count, void* values) {
  if (count) *count = name == CUDNN_ATTR_ENGINEHEUR_RESULTS || type == CUDNN_TYPE_INT64;
  if (!values || !room) return 0;
  bool is_workspace = name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE || name == CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE;
  if (type == CUDNN_TYPE_INT64) *(long*)values = is_workspace ? own->workspace : 0;
  if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) (*(Descriptor**)values)->workspace = own->workspace;
  return 0;
}
API(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, long, int, int, long, long, long, long, long, size_t* size) { return *size = 0; }
API(cudnnGetBatchNormalizationBackwardExWorkspaceSize, long, int, int, long, long, long, long, long, long, long, size_t* size) { return *size = 0; }
API(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, long, int, int, long, long, size_t* size) { return *size = 0; }
