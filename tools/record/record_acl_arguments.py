"""Records what Arm Compute Library's headers make of each constructor that qpool.acl has.

    python record_acl_arguments.py > arguments.cpp

The program prints a line of JSON for each expression: its fields, and validate()'s verdicts.
"""

from __future__ import annotations

FLAT = [
    "",
    "PoolingType::AVG, DataLayout::NHWC",
    "PoolingType::L2, 3, DataLayout::NCHW",
    "PoolingType::MAX, Size2D(3, 2), DataLayout::UNKNOWN",
    *(
        f"PoolingType::AVG, Size2D(5, 4), DataLayout::NHWC, PadStrideInfo({steps})"
        for steps in (
            *("", "2", "2, 3", "2, 3, 1", "2, 3, 1, 2", "2, 3, 1, 2, DimensionRoundingType::CEIL"),
            "2, 3, 0, 1, 2, 3, DimensionRoundingType::FLOOR",
        )
    ),
    *(
        f"PoolingType::{pool}, DataLayout::{layout}, PadStrideInfo(2, 2, 1, 1), {flags}"
        for pool in ("MAX, 2", "MAX, 3", "AVG, 3")
        for layout in ("NHWC", "NCHW")
        for flags in ("true", "false, true", "false, false, false", "false, false, true, true")
    ),
]
SOLID = [
    "",
    "PoolingType::AVG",
    "PoolingType::L2, 2",
    "PoolingType::MAX, Size3D(2, 3, 4), Size3D(3, 2, 1)",
    "PoolingType::AVG, 4, Size3D(1, 1, 1), Padding3D(1, 2, 3), true",
    "PoolingType::AVG, 6, Size3D(1, 2, 1), Padding3D(0, 1, 2, 3, 4, 5), false, true",
    "PoolingType::MAX, 2, Size3D(2, 2, 2), Padding3D(), true, false, DimensionRoundingType::CEIL",
]
COMMON = ["pool_type", "pool_size.width", "pool_size.height", "exclude_padding"]
COMMON += ["is_global_pooling", "fp_mixed_precision"]
SIDES = ["left", "right", "top", "bottom"]
FIELDS = {
    "PoolingLayerInfo": [
        *COMMON,
        *("data_layout", "use_inf_as_limit", "use_kernel_indices"),
        *(f"pad_stride_info.pad_{side}()" for side in SIDES),
        *(f"pad_stride_info.{part}" for part in ("stride().first", "stride().second", "round()")),
    ],
    "Pooling3dLayerInfo": [
        *COMMON,
        *("pool_size.depth", "stride.width", "stride.height", "stride.depth", "round_type"),
        *(f"padding.{side}" for side in (*SIDES, "front", "back")),
    ],
}
# The library's objects lie in oversized storage, as in acl_driver.cpp.
HEAD = """
#include <cstdio>
#include "arm_compute/core/TensorInfo.h"
#include "arm_compute/core/utils/DataTypeUtils.h"
#include "arm_compute/runtime/NEON/functions/NEPoolingLayer.h"
using namespace arm_compute;
TensorInfo *tensor(std::string type, DataLayout layout, TensorShape shape) {
    int code = 1;
    while (string_from_data_type(DataType(code)) != type) ++code;
    auto *info = new (calloc(1, 4096)) TensorInfo(shape, 1, DataType(code));
    info->TensorInfo::set_data_layout(layout);
    return info;
}
void verdicts(const Pooling3dLayerInfo &) {}
void verdicts(const PoolingLayerInfo &info) {
    if (!info.pad_stride_info.has_padding() || info.pool_size.width > 3) return;
    const auto layout = info.data_layout;
    const size_t side = (8 + 2 - info.pool_size.width) / 2 + 1;
    const auto out = layout == DataLayout::NHWC ? TensorShape(8, side, side) : TensorShape(side,
    side, 8);
    for (const char *type : {"F16", "F32", "QASYMM8"})
        for (bool has_indices : {false, true}) {
            auto *indices = has_indices ? tensor("U32", layout, out) : nullptr;
            auto *src = tensor(type, layout, TensorShape(8, 8, 8));
            const bool is_fine = bool(NEPoolingLayer::validate(src, tensor(type, layout, out), info,
            indices)); printf(",[\\"%s\\",%d,%d]", type, has_indices, is_fine);
        }
}
int main() {
"""


def statements(kind: str, arguments: str) -> str:
    expression = f"{kind}({arguments})"
    fields = ",".join(f'\\"{name}\\":%d' for name in FIELDS[kind])
    values = ",".join(f"int(info.{name})" for name in FIELDS[kind])
    return (
        f'{{ auto info = {expression}; printf("[\\"{expression}\\",{{{fields}}}", {values}); '
        'verdicts(info); puts("]"); }'
    )


if __name__ == "__main__":
    print(HEAD, *(statements("PoolingLayerInfo", each) for each in FLAT), sep="\n")
    print(*(statements("Pooling3dLayerInfo", each) for each in SOLID), "}", sep="\n")
