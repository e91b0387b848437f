"""Learning without Forgetting (Li and Hoiem, 2016)."""

from comem_jax.losses import logit_distillation, similarity_distillation
from comem_jax.methods.base import Scalars, Step
from comem_jax.methods.rivals.shared.base import Rival, cosines, embedded


class LwF(Rival):
    """Matches the teacher's softened outputs on the current batch. It stores nothing."""

    term_names = ("distillation",)

    def terms(self, step: Step) -> tuple[Scalars, Scalars]:
        softness, mask = self.settings.temperature, step.pairs.mask
        if step.kind == "retrieval":
            scale = self.config.train.logit_scale / softness
            old, new = cosines(step.teacher, step.before), cosines(step.student, step.pairs)
            divergence = similarity_distillation(scale * old, scale * new, mask)
        else:
            head = step.teacher.fusions[step.kind]
            old = head(*embedded(step.teacher, step.before))
            new = step.student.fusions[step.kind](*embedded(step.student, step.pairs))
            divergence = logit_distillation(old / softness, new / softness, mask, head.in_use)
        return {"distillation": softness**2 * divergence}, {}
