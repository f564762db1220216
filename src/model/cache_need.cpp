#include "model/cache_need.h"

#include <cmath>

#include "core/check.h"
#include "octavo/kv_cache.h"

namespace octavo::model {

void validate(const std::vector<CacheFormat>& formats, const std::vector<CacheNeed>& needs) {
  require(formats.size() == needs.size(), "model: there are ", formats.size(),
          " cache formats for ", needs.size(), " layers");
  for (std::size_t layer = 0; layer < needs.size(); ++layer) {
    const auto* need = std::get_if<KvNeed>(&needs[layer]);
    if (need == nullptr) continue;
    const CacheFormat& format = formats[layer];
    const int heads = need->all_kv_heads;
    require(is_cache_format(format.dtype), "model: the cache cannot be ", format.dtype,
            "; use fp8_e4m3, fp8_e5m2, bfloat16 or float16");
    for (const std::vector<float>& scales : {format.k_scales, format.v_scales}) {
      require(scales.empty() || std::ssize(scales) == heads, "model: layer ", layer, " has ",
              scales.size(), " KV scales for ", heads, " KV heads");
      for (const float scale : scales) {
        require(std::isnormal(scale) && scale > 0, "model: a KV scale of layer ", layer, " is ",
                scale, ", but it must be positive and finite, and not subnormal");
      }
    }
  }
}

}  // namespace octavo::model
