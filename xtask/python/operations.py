"""Every operation that `generate` knows, on its edge cases. Each expression is one output of a model.

`x` is [batch, length, 6], `ids` is [batch, length] with values from -3 to 4, and `image` is [batch, 4, height, width].
"""

from __future__ import annotations

from typing import Any

import torch
from support import scrambled
from torch import Tensor, nn
from torch.nn import functional

ELEMENTS = """
x.abs(); -x; -ids; x.sign(); ids.sign(); x.square(); ids.square(); x.exp(); ids.exp(); p.log(); p.log1p(); p.sqrt()
x.sin(); x.cos(); u.tan(); x.sinh(); x.cosh(); x.tanh(); u.asin(); u.acos(); x.atan(); x.asinh(); (p + 1).acosh()
u.atanh(); x.erf(); x.erfc(); x.deg2rad(); x.rad2deg(); p.rsqrt(); p.reciprocal(); x.exp2(); (x * 1e-5).expm1()
p.log2(); p.log10(); (u.abs() + 0.01).logit(); (ids / 4).sinc(); x.floor(); x.ceil(); (ids / 2).round(); x.trunc()
ids.floor(); x.frac(); odd.isnan(); odd.isinf(); odd.isfinite(); odd.isneginf(); odd.isposinf(); x.detach()
odd.nan_to_num(2.0, 3.0, -4.0); odd.nan_to_num().clamp(-9, 9); x.absolute(); x.negative(); x.sgn(); (x * 3).long()
ids.bool(); x.bool(); keep.float(); keep.long(); (ids * 100).to(torch.uint8); (ids * 100).to(torch.int8); ids.type_as(x)
x.to(ids); x.relu(); ids.relu(); F.relu6(x * 5); x.sigmoid(); F.silu(x); F.mish(x); F.selu(x); F.logsigmoid(x * 30)
F.gelu(x); F.gelu(x, approximate="tanh"); F.leaky_relu(x); F.leaky_relu(x, 0.3); F.elu(x, 0.7); F.celu(x, 2.0)
F.prelu(image, self.channels); F.hardtanh(x); F.hardtanh(x, -0.2, 0.4); F.hardsigmoid(x * 4); F.hardswish(x * 4)
F.hardshrink(x); F.softshrink(x, 0.3); F.softplus(x * 40); F.softplus(x, 2, 1); F.softsign(x); F.threshold(x, 0.1, 5.0)
F.glu(x); F.tanhshrink(x * 3); x.softmax(-1); x.softmax(1); F.softmin(x, 0); x.log_softmax(-2)
ids.softmax(1, torch.float32); F.dropout(x, 0.5, False); F.dropout2d(image, 0.5, False); x + v; v + x
x + ids[..., None]; ids + 0.5; ids + 2; keep + keep.flip(1); keep + 1; x.add(v, alpha=3); x - v
x.subtract(2, alpha=0.5); 1 - x; 2 - ids; 1.5 - ids; torch.rsub(x, v, alpha=2); x * v; ids * 0.5; keep * 2.5
keep * keep.flip(1); x.multiply(x.sum()); x / p; ids / 2; 2 / p; x.divide(v); x.true_divide(3); ids // 2; ids // -3
x // 0.3; ids.div(2, rounding_mode="trunc"); ids.div(-2, rounding_mode="floor"); x.div(0.3, rounding_mode="trunc")
ids % 3; ids % -3; x % 0.7; x % -p; 5 % p; ids.fmod(2); x.fmod(0.7); x**2; x**3; p**0.5; p**-1.5; ids**3; 2**x; p**x
ids ** ids.abs(); 2 ** ids.abs(); x.atan2(v); x.hypot(v); x.maximum(v); ids.minimum(ids.flip(1)); torch.max(x, v)
torch.min(x, v); x.logaddexp(v); x.lerp(v, 0.3); x.lerp(p, u); x.addcmul(p, v, value=0.5); x.addcdiv(v, p)
x.clamp(-0.5, 0.2); x.clip(min=0); ids.clamp(max=1); ids.clamp(0.5, 1.5); x.clamp(v, p); x.clamp_min(0.1)
x.clamp_max(v); x.clamp(1, -1); ids == 1; ids != ids.flip(1); ids < 0.5; ids <= 0; x > v; x >= ids[..., None]
keep == keep.flip(1); ids.not_equal(1); ids.less(1); ids.less_equal(1); ids.greater(1); ids.greater_equal(1)
ids < x.shape[1] - 4; ~keep; ~ids; ids.logical_not(); keep.logical_and(ids); keep.logical_or(keep[:, :1])
keep.logical_xor(ids); keep & keep[0]; keep | False; keep ^ keep[:, :1]; ids & 6; ids | ids[0]; ids ^ 5
keep.bitwise_and(keep[0]); ids.bitwise_or(2); ids.bitwise_xor(ids[0]); ids << 2; ids >> 1; ids.bitwise_left_shift(1)
ids.bitwise_right_shift(ids.abs()); torch.where(x > 0, x, v); torch.where(keep, 1.0, ids); torch.where(keep, ids, 7)
torch.where(keep, 2, 3); torch.where(x > 0, v, 0.0); torch.where(x > 0, 0.0, x); torch.where(keep, keep[0], ~keep)
x.masked_fill(keep[..., None], -1e4); x.masked_fill(v > 0, x.max()); v.masked_fill(x > 0, 2); x * x.shape[1]
keep.masked_fill(ids > 2, False); x / x.shape[1] ** 0.5; x.masked_fill(x < -1, -torch.inf).exp(); x * 3.14159
x.arctan(); torch.special.expit(x); F.rrelu(x); ids.abs().xlogy(p[..., 0]); x.isclose(x.round(), 0.1, 0.2); ids * 0
(ids * 60).byte() + 200; ~ids.byte(); (ids * 30).char() * 3; x * (x.shape[1] > 6); keep.maximum(keep[:1])
torch.max(keep, keep[:1]); (x.double().relu() + torch.finfo(torch.float64).tiny).log() > -800
"""

SHAPES = """
x.ravel(); x.fliplr(); x.flipud(); torch.where(keep)[1]; ids.nonzero(as_tuple=True)[0]; keep.cummax(1).values
keep.scatter(1, ids.abs(), True); keep.index_fill(1, self.order[:2], False); keep.index_put((ids[:, 0] % 2,), keep[0])
x.view(-1, 3); x.reshape(x.shape[0], -1); x.view(x.shape[0], x.shape[1], 2, -1); x.view(-1, x.shape[1], 3, 2)
x.sum().view(1, 1); x[:1, :1, :1].view(()); x.flatten().view_as(x); x.flatten(1).reshape_as(p); v.expand_as(x)
v.expand(2, -1); x[:, :1].expand(-1, 3, -1); v.broadcast_to(x.shape); x.sum().expand(2, 3); image.flatten(1, 2)
x.sum().flatten(); x.unflatten(-1, (2, -1)); x[:, :1].squeeze(1); x.squeeze(2); v[None, :, None].squeeze()
image[:1, :, :1].squeeze((0, 2)); v[:1].squeeze(); x.unsqueeze(-1); x.sum().unsqueeze(0); x.transpose(0, -1)
x.swapdims(1, 2); x.swapaxes(0, 1); ids.t(); v.t(); x.mT; ids.T; image.permute(2, -1, 0, 1); image.movedim(1, -1)
image.moveaxis((0, 3), (2, 0)); x.flip(0, -1); keep.flip(1); x.roll(2, 1); x.roll((-1, 7), (0, 2)); x.roll(3)
torch.cat([x, p], 1); torch.concat([ids, x[..., 0]], -1); torch.concatenate([keep, keep]); torch.stack([x, p], -1)
torch.stack([x.sum(), p.sum()]); torch.hstack([ids, ids]); torch.vstack([v, v]); x.split(4, 2)[1]; x.chunk(3, -1)[2]
x.split([1, 5], -1)[1]; x.unbind(2)[3]; x.tensor_split(4, 2)[2]; x.split([1, x.shape[1] - 3, 2], 1)[2]
torch.cat([x, p], 1).chunk(2, 1)[1]; torch.cat([x, p]).split(x.shape[0])[1]; torch.cat([x, p]).tensor_split(2)[1]
v.repeat(2, 3); x.repeat(1, 2, 1); x.tile(2); v.repeat(x.shape[0], 1); x.repeat_interleave(2, 1)
ids.repeat_interleave(3); torch.meshgrid(v, v[:3], indexing="ij")[1]; torch.meshgrid(v, x[0, :, 0], indexing="xy")[0]
torch.broadcast_tensors(v, x)[0]; torch.cat([-x[..., 3:], x[..., :3]], -1); F.pixel_shuffle(image, 2)
F.pixel_unshuffle(image[..., :6, :4], 2); F.channel_shuffle(image, 2); F.pad(x, (1, 2))
F.pad(ids, (0, 2, 1, 0), value=9); F.pad(x, (-1, 2, 1, -2), value=0.5); F.pad(keep, (1, 0), value=True)
F.pad(x, (0, 0, 0, -x.shape[1] % 4 + 1)); F.pad(image, (2, 1, 0, 3), "reflect")
F.pad(image, (2, -1, 1, 3), "replicate"); F.pad(x, (2, 3), "circular"); torch.constant_pad_nd(x, (1, 1), 2.0); x[:, 1:]
x[:, :-1]; x[:, 1:-1]; x[..., -2:]; x[..., ::2]; x[..., 1:100:3]; x[..., 4:2].sum(); x[:, x.shape[1] - 2 :]
x[:, -x.shape[0] :]; x.narrow(1, -3, 2); x.narrow(1, x.shape[1] - 3, 2); x[1]; x[:, -1]; v[2]; v[-1]
x[:, x.shape[1] - 2]; image.diagonal(1, 1, 2); x[..., :3].diagonal(-1, 2, 1); v.diag(1); self.matrix.diag(-1)
x.diag_embed(); v.diag_embed(1, 1, 0); x.unfold(2, 3, 2); x.index_select(2, ids[0].abs()); x.take(ids); x[:, :, ids]
x[ids[:, 0] % 2]; image[:, ids - 1, ids[0]]; image[ids % 2, :, ids]; v[ids]; x[:, [0, -1]]; keep[:, ids[0]]; x[keep]
x[..., v > 0]; x[x > 99].sum(); x.masked_select(v > 0); ids.nonzero(); x.masked_scatter(keep[..., None], p)
x.index_add(2, ids[0].abs(), (p @ p.mT)[..., : ids.shape[1]], alpha=2); x.index_copy(2, self.order[:2], p[..., :2])
x.index_fill(2, self.order[:3], -1); x.gather(2, ids.abs()[..., None])
image.gather(1, ids.abs()[:, None, :2, None] % 4); self.matrix.take_along_dim(self.order[None], 1)
x.take_along_dim(self.order); x.scatter(2, ids.abs()[..., None], p); x.scatter(2, ids.abs()[:1, :2, None], 7.0)
x.scatter_add(1, ids.abs()[..., None].expand_as(x) % 2, p); x.scatter_reduce(2, ids.abs()[..., None], p, "amax")
F.embedding(ids.abs(), self.matrix); F.embedding(ids[0].abs(), self.matrix, 0)
F.embedding(ids[0, 0].abs(), self.matrix); x.index_put((ids[:, 0] % 1,), p, accumulate=True); x.index_put((keep,), v)
x.index_put((keep,), p[keep]); x.slice_scatter(p[..., :3], 2, 0, 6, 2); x.select_scatter(p[:, 0], 1, -1)
v.select_scatter(x.sum(), 0, 1); self.matrix.diagonal_scatter(v[:5]); torch.zeros(2, x.shape[1])
torch.ones((), dtype=torch.bool); x.new_full((2,), 3); ids.new_zeros(x.shape); x.new_ones(3)
torch.full((x.shape[0], 2), x.shape[1]); torch.scalar_tensor(2.5); torch.empty(3).fill_(2); torch.zeros_like(ids)
torch.ones_like(x, dtype=torch.bool); torch.full_like(ids, 4); torch.empty_like(x).copy_(v); x.clone().fill_(x.max())
x.clone().zero_(); torch.arange(x.shape[1]); torch.arange(2, 9, 3); torch.arange(5, -4, -2); torch.arange(0, 1, 0.15)
torch.arange(1, x.shape[1], dtype=torch.float32); torch.linspace(2, 2, 1); torch.linspace(-1, 2, 7); torch.eye(3)
torch.eye(2, x.shape[1], dtype=torch.long); F.one_hot(ids.abs(), 5); x.tril(); x.triu(2); keep.tril(-1)
torch.tensor([[1.5, 2.0], [3.0, -4.0]]) * x.sum(); torch.arange(3.0).long() + self.order[:3]
"""

REDUCTIONS = """
v.vdot(v); x.inner(self.matrix); torch.tensordot(x, self.kernel, ([2], [-1])); torch.tensordot(v, v, 0); x.median()
self.matrix.trace(); torch.cross(x[..., :3], p[..., 3:], -1); x.median(1).values; ids.median(0, True).values
torch.searchsorted(v.sort()[0], x); torch.isin(ids, self.order[:3]); sum(x.aminmax(dim=1)); F.huber_loss(x, p, delta=2)
F.binary_cross_entropy(u.abs(), x.sigmoid()); F.smooth_l1_loss(x, p, beta=0.5); F.kl_div(x, x.relu(), reduction="sum")
F.kl_div(x, u, reduction="batchmean", log_target=True); x.sum(); x.sum(1); x.sum((0, -1)); x.sum((2, 0), keepdim=True)
keep.sum(); keep.sum(1); x.sum((0, 1, 2)); v.sum(0); ids.sum(1, dtype=torch.float32); x.mean(); x.mean(-1, keepdim=True)
image.mean((2, 3)); x.prod(2); v.prod(); x.amax(); x.amax((0, 1)); ids.amin(1, keepdim=True); x.max(); ids.min()
x.max(1).values; x.max(1).indices; keep.max(1).values; sum(x.min(-1, keepdim=True)); x.argmax(); keep.int().argmax(1)
x.argmin(0, keepdim=True); v.argmax(0); keep.any(); keep.all(1); ids.any(0, keepdim=True); (x > -1).all((0, 2))
ids.count_nonzero(); ids.count_nonzero(1); (x * 99).logsumexp(1); x.logsumexp((0, 2), keepdim=True); x.var()
x.var(1, unbiased=False); x.var((0, 2), correction=2, keepdim=True); x.std(-1); x.std(unbiased=False)
sum(torch.var_mean(x, 1)); sum(torch.std_mean(x, (1, 2), keepdim=True)); x.norm(); x.norm(1, 2); x.norm(3, (0, 1), True)
x.norm(torch.inf, 1); ids.float().norm(0, 1); torch.linalg.norm(x, dim=-1); F.normalize(x, dim=-1); x.cumsum(1)
keep.cumsum(-1); x.cumprod(2); x.cummax(1).values; x.cummin(2).values; x.diff(); ids.diff(2, 1)
ids.diff(prepend=ids[:, :1] - 1); keep.diff(); x.sort().values; x.sort(1, descending=True).indices; x.argsort(0)
x.argsort(descending=True); x.topk(2).values; x.topk(3, 1).indices; x.topk(2, largest=False).values
x.topk(2, 1, largest=False).indices; F.cosine_similarity(x, p); F.cosine_similarity(x, v, -1); torch.cdist(x, p * 3)
torch.cdist(x, self.matrix, 1); torch.bucketize(ids, self.order.sort().values)
torch.bucketize(x, v.sort()[0], right=True); F.linear(x, self.matrix); F.linear(v, self.matrix, v[:5])
F.bilinear(x, p, self.kernel[:, 0, :, None] * self.matrix[:3, None], v[:3]); x @ self.matrix.T; x @ p.mT; x @ v
v @ x.mT; v @ v; self.matrix @ x.mT; x[:, None] @ p.mT; x[0].mm(p[1].T); x.bmm(p.mT); self.matrix.mv(v); v.dot(v)
v[:5].addmm(x[0], self.matrix.T); v[:5].addmm(x[0], self.matrix.T, beta=0.5, alpha=2)
x[..., :1].baddbmm(x, p.mT, beta=0); v.outer(ids[0]); torch.linalg.cross(x[..., :3], p[..., 3:])
torch.einsum("bld,od->blo", x, self.matrix); torch.einsum("... i, ... i -> ...", x, p)
torch.einsum("ii", self.matrix[:, :5]); torch.einsum("bl,bld,d->db", x[..., 0], p, v); attend(image, image, image)
attend(x, p, u, scale=0.3); attend(x[0], p[0], u[0]); attend(x[:, :3], p, u, is_causal=True)
attend(x, p, u[..., :2], keep[:, None]); attend(x[:, None], p[:, None], u[:, None], keep[:, None, :, None])
attend(x[:, None], p[:, None], u[:, None], x[0] @ p[0].T); attend(image, image[:, :2], image[:, 2:], enable_gqa=True)
attend(image[:, None], image[:, None], image[:, None], image[0, 0, :, 0] > -1); attend(image[:1], image, image)
F.layer_norm(x, (6,)); F.layer_norm(x, (6,), v); F.layer_norm(x, (6,), v, -v, 0.1); F.rms_norm(x, (6,))
F.rms_norm(x, (6,), v, 0.1); F.layer_norm(x.unflatten(2, (2, 3)), (2, 3), v.view(2, 3), v.view(2, 3))
F.group_norm(image, 2); F.group_norm(image, 4, self.channels, self.channels, 0.1)
F.batch_norm(image, self.channels.detach(), self.channels.detach().exp())
F.batch_norm(image, None, None, self.channels, None, True); F.instance_norm(image, bias=self.channels)
torch._weight_norm(self.kernel, v[:3, None, None]); torch._weight_norm(self.kernel, v[0], -1)
F.local_response_norm(image, 3); self.order.sort().indices + 2 * self.order; self.order.topk(2).indices * self.order[:2]
x.argmax(2) * ids; ids.argmax(1) * ids[:, 0]; x.argsort()[..., 0] * ids; ids.nonzero() * ids[0, :2]
x.topk(1).indices[..., 0] * ids; x.histc(5, -1, 1); ids.float().histc(4, 0, 3); aten._to_copy(ids, dtype=torch.float32)
aten._unsafe_view(x, [-1, 2])
torch.ops.transformers.grouped_mm_fallback(self.matrix, self.kernel.mT, torch.tensor([2, 2, 4], dtype=torch.int32))
F.mse_loss(x, p); F.l1_loss(x, p, reduction="sum"); F.mse_loss(x, p, reduction="none")
F.cross_entropy(x.flatten(0, 1), ids.flatten().abs(), ignore_index=1); F.nll_loss(x.mT, ids.abs(), reduction="none")
F.binary_cross_entropy_with_logits(x, u.abs()); F.pairwise_distance(x, p)
"""

WINDOWS = """
F.max_pool2d(image, 3, 2, 1, return_indices=True)[1] * ids[0, 0]; F.max_pool1d(x, 2, return_indices=True)[1]
F.max_unpool2d(*F.max_pool2d(image, 2, return_indices=True), 2, output_size=image.shape); F.max_pool1d(x.mT, 2)
F.affine_grid(x[:, :2, :3], [x.shape[0], 1, 3, 4], False); F.affine_grid(self.kernel[:, :2, :3], [3, 1, 1, 4], True)
F.conv1d(image[:, :, 0], self.kernel[..., :3], v[:3], 2, 1)
F.conv1d(image[0, :, 0], self.kernel[..., :2], padding="same", dilation=3)
F.conv2d(image, self.window, self.channels, (2, 1), (1, 2), 1, 2)
F.conv2d(image, self.window, padding="same", groups=2)
F.conv2d(image[0], self.window, padding="valid", dilation=2, groups=2)
F.conv3d(image[:, None], self.window[:, None], None, 1, 1)
F.conv_transpose1d(image[:, :3, 0], self.kernel, None, 2, 1, 1)
F.conv_transpose2d(image, self.window, self.channels, 2, (1, 0), (0, 1), 2)
F.conv_transpose3d(image[:, :, None], self.window[:, None], dilation=2); F.max_pool1d(x, 2)
F.max_pool1d(x[0], 3, 2, 1, ceil_mode=True); F.max_pool2d(image, 3, 2, 1)
F.max_pool2d(image[..., :7, :8], (2, 3), (3, 2), 1, (2, 1), True); F.max_pool2d(image[0], 2)
F.max_pool3d(image[:, None], (2, 3, 2), 2, 1); F.avg_pool1d(x, 3, 2, 1, count_include_pad=False); F.avg_pool2d(image, 2)
F.avg_pool2d(image[..., :7, :8], 3, 2, 1, True); F.avg_pool2d(image, (3, 2), 1, 1, False, False)
F.avg_pool3d(image, 2, 1, 1, False, False); F.adaptive_avg_pool1d(x, 4); F.adaptive_avg_pool2d(image, (3, 5))
F.adaptive_avg_pool2d(image[0], 1); F.adaptive_avg_pool3d(image[:, None], (3, 2, 2)); F.adaptive_max_pool1d(x, 4)
F.adaptive_max_pool2d(image, (3, 1)); F.adaptive_max_pool3d(image, 2); F.lp_pool2d(image, 2, 2)
F.unfold(image, (2, 3), (2, 1), 1, 2); F.fold(F.unfold(image[..., :6, :7], 3, 1, 1, 2), (6, 7), 3, 1, 1, 2)
resize(image, scale_factor=2); resize(image, (5, 13)); resize(image[..., :7, :8], scale_factor=1.7); resize(x, 11)
resize(image[:, None], (3, 4, 9)); resize(image, (5, 13), mode="nearest-exact"); resize(x, 4, mode="nearest-exact")
resize(image[:, None], scale_factor=2, mode="nearest-exact"); resize(x, 9, mode="linear")
resize(image, (13, 5), mode="bilinear"); resize(image, (13, 1), mode="bilinear", align_corners=True)
resize(image, scale_factor=1.3, mode="bilinear")
resize(image[:, None], (5, 3, 11), mode="trilinear", align_corners=True); resize(image, (12, 5), mode="bicubic")
resize(image, scale_factor=(0.6, 2.1), mode="bicubic", align_corners=True)
resize(image, (3, 14), mode="bilinear", antialias=True); resize(image, (4, 3), mode="bicubic", antialias=True)
resize(image, (3, 2), mode="area"); resize(image[..., :3, :3], image.shape[2:], mode="bilinear")
F.grid_sample(image, x.unflatten(2, (3, 2)), align_corners=False)
F.grid_sample(image, x.unflatten(2, (3, 2)), padding_mode="border", align_corners=True)
F.grid_sample(image, x.unflatten(2, (3, 2)), padding_mode="reflection", align_corners=False)
"""

GROUPS = {"elements": ELEMENTS, "shapes": SHAPES, "reductions": REDUCTIONS, "windows": WINDOWS}


class Operations(nn.Module):
    def __init__(self, expressions: str) -> None:
        super().__init__()
        self.expressions = [text.strip() for line in expressions.splitlines() for text in line.split(";") if text]
        shapes = {"vector": (6,), "channels": (4,), "matrix": (5, 6), "kernel": (3, 4, 6), "window": (4, 2, 3, 2)}
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape)))
        self.register_buffer("order", torch.tensor([4, 0, 5, 2, 1, 3]))
        scrambled(self)

    def forward(self, x: Tensor, ids: Tensor, image: Tensor) -> dict[str, Tensor]:
        names: dict[str, Any] = {"torch": torch, "F": functional, "self": self, "x": x, "ids": ids, "image": image}
        names |= {"attend": functional.scaled_dot_product_attention, "resize": functional.interpolate}
        names["aten"] = torch.ops.aten
        # Positive, within -1 and 1, a mask, and with NaN and infinities.
        names |= {"v": self.vector, "p": x.flip(2).abs() + 0.5, "u": x.tanh() * 0.9, "keep": ids > -1}
        names["odd"] = ids / (ids // 2 * 2)
        return {f"case_{number}": eval(text, names) for number, text in enumerate(self.expressions)}


def sample(batch: int, length: int, height: int, width: int) -> tuple[Tensor, ...]:
    ids = (torch.randperm(batch * length) % 8 - 3).view(batch, length)
    return torch.randn(batch, length, 6), ids, torch.randn(batch, 4, height, width)
