apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - replicas.yaml
  - router.yaml
# No image is published: build both, push them, and put their names here.
images:
  - name: foredraft
    newName: registry.example.com/foredraft
    newTag: 0.2.0
  - name: foredraft-router
    newName: registry.example.com/foredraft-router
    newTag: 0.2.0
