apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: chat
spec:
  predictor:
    # Running requests get 30 s after SIGTERM.
    terminationGracePeriodSeconds: 45
    model:
      modelFormat:
        name: openvino
      runtime: ovswap
      # A folder that holds 1/openvino_model.xml, or several models' folders.
      storageUri: pvc://models/chat
