mod quota_model;
