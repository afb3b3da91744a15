name: Bug
description: Something crashes, trains wrongly, runs out of memory or is slow.
labels: [bug]
body:
  - type: textarea
    id: problem
    attributes:
      label: What happened?
      description: And what did you expect?
    validations:
      required: true
  - type: textarea
    id: output
    attributes:
      label: The command, and the end of its output
      description: Issues are public. Take out any paths, captions and tokens that you would not publish.
      render: text
  - type: textarea
    id: report
    attributes:
      label: The doctor's report
      description: >-
        Run `python -m train_utils.doctor --report report.md` and paste that file. It holds no paths or names. For a
        problem with speed or memory, add `--pretrained_model_name_or_path` with your model, which takes longer. If
        the doctor cannot start, paste its error.
    validations:
      required: true
