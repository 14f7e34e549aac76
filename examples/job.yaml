# UNTRIED: this has never met a cluster.
# It needs Kubernetes 1.29 or later, for podReplacementPolicy.
# kubectl apply -f examples/job.yaml
# One pod on a spot machine. Its disk may be lost, so each new pod goes on from the mirror, with any number of GPUs.
apiVersion: batch/v1
kind: Job
metadata:
  name: detfit
spec:
  backoffLimit: 3
  podFailurePolicy:
    rules:
      - action: Ignore  # an eviction is no failure
        onPodConditions:
          - type: DisruptionTarget
      - action: FailJob  # a wrong config or dataset
        onExitCodes: {operator: In, values: [2]}
  podReplacementPolicy: Failed  # two pods must not write one mirror
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120  # to finish the step, save and upload
      containers:
        - name: train
          image: registry.example.com/detfit:1  # built from the Dockerfile, and pushed where the nodes can pull it
          args:
            - train
            - +experiment=coco_seg
            - size=medium
            - trainer.accelerator=cuda  # or a pod that sees no GPU would train on its CPUs
            - data.root=/data
            - run_dir=/scratch/run
            - resume=auto
            - save.mirror=s3://bucket/run
          envFrom:
            - secretRef: {name: s3-credentials}  # AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY
          resources:
            # Without requests, a pod gets the least CPU time and is evicted first. /dev/shm counts as its memory.
            requests: {cpu: 20, memory: 64Gi}
            limits: {memory: 64Gi, nvidia.com/gpu: 4}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: scratch, mountPath: /scratch}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: dataset}}
        - {name: scratch, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
