"""The distance of a student from its teacher."""

from torch import Tensor


def reverse_kl(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """KL(student || teacher) over the whole vocabulary (Agarwal et al., 2024): from [tokens, vocabulary] to [tokens].

    Models with one tokenizer may pad their vocabularies differently. Ids that only one of them has are left out.
    """
    width = min(student_logits.shape[1], teacher_logits.shape[1])
    student, teacher = (logits[:, :width].log_softmax(dim=-1) for logits in (student_logits, teacher_logits))
    return (student.exp() * (student - teacher)).sum(dim=-1)
