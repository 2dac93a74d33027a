{% extends "modules/modulefile.lua" %}

{% block provides %}
-- Loading another variant replaces this one.
family("hpcdl")
{% endblock %}

{# Unlike setenv, pushenv gives the user's own value back on unloading. #}
{% block environment %}
{{ super() | replace('setenv("HPCDL_', 'pushenv("HPCDL_') }}
{% endblock %}
