"""A worker extension that reports what its rank allocated."""

from tests.support.plans import weight_bytes


class Measuring:
    def allocated(self):
        a_token = sum(
            layer.spec.unpadded_page_size_bytes / layer.spec.block_size
            for layer in self.get_kv_cache_layer_configs().values()
            if layer.manager_cls.__name__ == "FullAttentionManager"  # not windows or states
        )
        return [weight_bytes(self.get_model()), a_token]
