# Three pods with a GPU each, for Kubeflow's training operator 1.x. See docs/guides/hardware/kubernetes.md.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: digits
spec:
  nprocPerNode: "1"  # The replicas in each pod. Keep it equal to the pod's GPUs.
  runPolicy:
    backoffLimit: 9  # Restarts, summed over the pods.
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: OnFailure
      template: &pod
        metadata:
          labels:
            sidecar.istio.io/inject: "false"  # Replicas connect on ports that no Service lists.
        spec:
          terminationGracePeriodSeconds: 120  # Enough for a step and a checkpoint.
          containers:
            - name: pytorch
              image: YOUR_IMAGE
              command: [python, -m, runner, strategy=ddp, logger=none, "hydra.run.dir=s3://YOUR_BUCKET/digits"]
              envFrom:
                - secretRef: {name: bucket}  # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and perhaps AWS_ENDPOINT_URL.
              env:
                - {name: LOCKSTEP_CACHE, value: /cache}
                - name: LOCKSTEP_SECRET
                  valueFrom:
                    secretKeyRef: {name: lockstep, key: secret}
              resources:
                limits: {nvidia.com/gpu: 1}
              volumeMounts:
                - {name: cache, mountPath: /cache}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: cache  # The first pod's working copy of the run.
              emptyDir: {}
            - name: shm  # A container's own 64 MB are too few for NCCL and for loader workers.
              emptyDir: {medium: Memory, sizeLimit: 8Gi}
    Worker:
      replicas: 2
      restartPolicy: OnFailure
      template: *pod
